"""Reaching the database: through connections of our own, or through the caller's."""

"""Stored statistics: queue counts and roll-ups of outcomes."""

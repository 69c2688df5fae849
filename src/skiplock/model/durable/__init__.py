"""Durable functions: their records, and how a replay finds them."""

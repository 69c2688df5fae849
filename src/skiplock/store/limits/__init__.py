"""Claiming from queues that have limits: concurrency, rates and order."""

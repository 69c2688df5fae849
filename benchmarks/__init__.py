"""Skiplock beside other job queues. README.md gives the method."""

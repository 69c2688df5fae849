"""A small process that writes a worker's heartbeats while a handler keeps the GIL."""

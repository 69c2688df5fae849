"""The SQL of durable functions, and of the updates that any job emits."""

"""Finding queues that have work, and claiming their jobs."""

"""Queues of pgmq as a second source of jobs."""

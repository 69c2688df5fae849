"""pgmq queues as an external source of jobs."""

"""Recording what became of jobs: outcomes, progress, logs, events and metrics."""

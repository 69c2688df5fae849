"""What an application calls: enqueuing jobs, and reading and managing stored ones."""

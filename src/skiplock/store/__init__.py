"""What happens to jobs in the database, written once for all dialects."""

"""Every read and write of jobs in the database, written once for all dialects."""

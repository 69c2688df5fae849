"""Read-only queries for people and tools: filters, pages and diagnoses."""

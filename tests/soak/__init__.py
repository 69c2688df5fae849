"""Real workers under a seeded mix of faults, then an audit: `python -m tests.soak --help`."""

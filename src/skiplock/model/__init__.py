"""Values and decisions: jobs, options, outcomes and their encoding. Nothing here does I/O."""

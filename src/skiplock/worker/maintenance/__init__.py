"""Periodic work that every worker shares: rescues, pruning, schedules and declarations."""

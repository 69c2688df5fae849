"""What an application declares: tasks, handlers and their dependencies."""

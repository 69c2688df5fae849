"""Running claimed jobs: on the event loop, on threads or in child processes."""

"""The worker that `runserver` runs, if SKIPLOCK["RUNSERVER_WORKER"] asks for one."""

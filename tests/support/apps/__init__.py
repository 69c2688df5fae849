"""Apps that the tests run in subprocesses."""

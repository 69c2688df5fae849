import time


def until(condition, timeout=30):
    """Wait for something that has no event of its own, and return its value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s"
        # Many conditions are queries, which would take CPU time from what is waited for.
        time.sleep(min(max(waited / 10, 0.01), 0.05))
    return value

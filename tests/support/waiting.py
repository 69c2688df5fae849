import time


def until(condition, timeout=30):
    """Wait for something that has no event of its own, and return its value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up, f"still false after {timeout} s"
        time.sleep(0.01)
    return value

import time


def until(condition, timeout=60.0, what=None):
    """Poll until `condition()` is true, and return its value."""
    ends = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > ends:
            detail = what() if callable(what) else what
            raise AssertionError(f"still not true after {timeout} s: {detail or condition}")
        time.sleep(0.01)
    return value

import contextvars
import time

looking_again = contextvars.ContextVar("looking_again", default=False)
"""True while `until` repeats a condition, which then sees a late message at its next look."""


def until(condition, timeout=60.0, what=None):
    """Poll until `condition()` is true, and return its value."""
    ends, value = time.monotonic() + timeout, condition()
    repeats = contextvars.copy_context()
    repeats.run(looking_again.set, True)
    while not value:
        if time.monotonic() > ends:
            detail = what() if callable(what) else what
            raise AssertionError(f"still not true after {timeout} s: {detail or condition}")
        time.sleep(0.01)
        value = repeats.run(condition)
    return value

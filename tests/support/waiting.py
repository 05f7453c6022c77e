import time


def until(condition, timeout=30, message=None):
    """Return the first true value of `condition()`. The timeout is a backstop, not a speed test."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(message() if message else f"still false after {timeout} s")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value

import contextlib
import time

import tarry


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


def once_available(call, *args):
    """Call until it works. With a short timeout, a healthy server on a busy machine can be late."""

    def attempt():
        with contextlib.suppress(tarry.StoreUnavailable, tarry.BrokerUnavailable):
            return [call(*args)]

    return until(attempt)[0]

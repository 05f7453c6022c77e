"""Noticing that the store's clock has stepped back.

A record that holds times also holds the time of its last write. If that is in the future, the
clock has stepped back, and every time in the record is too late by at least the difference.
"""

TOLERANCE = 1.0  # a smaller step does no harm, and may be only the error in reading the clock


def stepped_back_by(written_at: float, now: float) -> float:
    """How many seconds `written_at` is ahead of `now`, or 0 if it is not clearly ahead."""
    return written_at - now if written_at > now + TOLERANCE else 0.0

"""Collects the repair sweep's warnings, from this process and from those of a `Cluster`.

A repair hides the fault that made it necessary. So a test without faults must cause none.
"""

import contextlib
import logging
import re

_WARNING = re.compile(r"Repaired(?::| \d+ more).*")
_collectors = []


@contextlib.contextmanager
def collected():
    """A list that gets each warning until the block ends."""
    found = []

    def look(record):
        if str(record.msg).startswith("Repaired"):
            found.append(record.getMessage())
        return True

    logger = logging.getLogger("tarry")
    logger.addFilter(look)
    _collectors.append(found)
    try:
        yield found
    finally:
        _collectors.pop()
        logger.removeFilter(look)


def read(output):
    """Collect the warnings in what another process wrote."""
    for found in _collectors:
        found += _WARNING.findall(output)

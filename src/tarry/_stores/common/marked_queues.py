"""Where a store keeps a marked job, which is a job whose `min_format` is above 1.

The first release knows nothing of `min_format`, and claims from every queue that is not paused.
So a marked job is stored under another queue name, and a pause record for that name is stored no
later than the job. The name starts with a control character, so the first release refuses to
resume it. The value of the pause record is the real queue name. The record is never deleted.

None of this shows above the store contract. All of it is stored format, and must not change.
"""

import hashlib
import re
from collections.abc import Iterable

from tarry._stores.contract import FORMAT, MAX_NAME_BYTES

MARK = "\x10"
PAUSED = "paused/"
# The keys of the pause records: from the first, up to but not including the second.
PAUSE_KEYS = (PAUSED + MARK, PAUSED + "\x11")
# The stored names of jobs that need a newer release, as the same kind of range.
TOO_NEW = (f"{MARK}{FORMAT + 1:03d}", "\x11")

_STORED = re.compile(MARK + r"([0-9]{3})([:#])(.*)", re.DOTALL)


def stored_name(queue: str, min_format: int) -> str:
    """The queue name under which a job is stored."""
    if min_format <= 1:
        return queue
    name = f"{MARK}{min_format:03d}:{queue}"
    if len(name.encode()) <= MAX_NAME_BYTES:  # the size of MySQL's column
        return name
    return f"{MARK}{min_format:03d}#{hashlib.sha256(queue.encode()).hexdigest()}"


def parse(stored: str) -> tuple[str | None, int]:
    """The real queue name and the `min_format`.

    The name is None if it was too long to fit. Read it from the record `pause_key(stored)`.
    """
    if not (match := _STORED.match(stored)):
        return stored, 1
    return match[3] if match[2] == ":" else None, int(match[1])


def claimable_names(queue: str, max_format: int = FORMAT) -> list[str]:
    """The stored names of the jobs in `queue` that this release can run, one for each format.

    A format above `max_format` gets a name that no job has, so that statements keep their shape.
    """
    return [stored_name(queue, f) if f <= max_format else MARK for f in range(1, FORMAT + 1)]


def real_names(queues: Iterable[str]) -> dict[str, str]:
    """The queue that each of the queues' claimable names stands for."""
    return {name: queue for queue in queues for name in claimable_names(queue)}


def pause_key(stored: str) -> str:
    """The key of the record that keeps the first release from claiming under a stored name."""
    return PAUSED + stored

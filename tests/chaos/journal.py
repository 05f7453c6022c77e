"""One file to which every process appends events. tarry does not use it.

Its times are monotonic. That clock is shared by the machine's processes and is never skewed.
"""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections import defaultdict
from pathlib import Path

import msgspec

_PROCESS = os.urandom(4).hex()
_numbers = itertools.count(1)


def new_name():
    return f"{_PROCESS}-{next(_numbers)}"


def folder():
    return Path(os.environ["TEST_FOLDER"])


def note(event, **fields):
    _own().note(event, **fields)


@functools.cache
def _own():
    return Journal(folder())


class Journal:
    def __init__(self, folder):
        self._path = Path(folder, "chaos.jsonl")
        self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._lock = threading.Lock()
        self._events = defaultdict(list)
        self._offset = 0

    def note(self, event, **fields):
        entry = {"event": event, "pid": os.getpid(), "time": time.monotonic(), **fields}
        # A kill can cut a line short, so each line also starts with a newline.
        os.write(self._fd, b"\n" + msgspec.json.encode(entry) + b"\n")

    def read(self):
        """The entries so far, by event."""
        with self._lock, open(self._path, "rb") as file:
            file.seek(self._offset)
            lines, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(lines + newline)
            for line in filter(None, lines.split(b"\n")):
                with contextlib.suppress(msgspec.DecodeError):
                    entry = msgspec.json.decode(line)
                    self._events[entry["event"]].append(entry)
        return self._events

    def size(self):
        return self._path.stat().st_size

    def close(self):
        os.close(self._fd)

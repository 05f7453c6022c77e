"""Ending process groups, also when this process dies."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

# This program kills the children when its input ends, which is when the supervisor has died.
# A child cannot notice that by itself, because a job may hold its GIL.
_KILLER = """
import os, signal, sys
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
groups = []
for line in sys.stdin:
    groups = line.split()
for group in groups:
    try:
        os.killpg(int(group), signal.SIGKILL)
    except OSError:
        pass
"""


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


class GroupKiller:
    """Makes process groups die with this process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: set[int] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def watch(self, leader: int) -> None:
        with self._lock:
            self._groups.add(leader)
            self._send()

    def forget(self, leader: int) -> None:
        with self._lock:
            self._groups.discard(leader)
            self._send()

    def check(self) -> None:
        with self._lock:
            if self._process and self._process.poll() is not None:
                self._send()

    def _send(self) -> None:
        if self._process is None or self._process.poll() is not None:
            if not self._groups:
                return
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _KILLER],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `check` starts another
            self._process.stdin.write(f"{' '.join(map(str, self._groups))}\n".encode())

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._process.communicate()
                self._process = None

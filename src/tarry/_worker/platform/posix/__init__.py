"""Linux and macOS: sessions, signals and socket pairs."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from functools import partial

from tarry._worker.platform.interface import ChildSide, ProcessStarter, System
from tarry._worker.platform.permits import PermitTaker
from tarry._worker.platform.posix import fork_server
from tarry._worker.platform.posix.init import fork_under_init
from tarry._worker.platform.posix.processes import PosixStarter, read_ready

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class PosixSystem(System):
    def starter(self, arguments: Sequence[str]) -> ProcessStarter:
        return PosixStarter([sys.executable, *arguments])

    def connect(self, handles: str, slots: str) -> ChildSide:
        # Service managers signal every process, but only the supervisor may end a child. A
        # handler, since SIG_IGN would pass on to the programs that jobs start.
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        if slots == fork_server.FLAG:
            sys.argv[-2:] = handles, slots = fork_server.serve(int(handles))
        os.register_at_fork(after_in_child=_restore_signals)
        fds = [int(fd) for fd in handles.split(",")]
        for fd in fds:
            os.set_inheritable(fd, False)
        permits = PermitTaker(partial(read_ready, fds[1])) if fds[1:] else None
        return ChildSide(socket.socket(fileno=fds[0]), permits, int(slots))

    def on_stop_request(self, callback: Callable[[], None]) -> None:
        fork_under_init()
        for number in _SIGNALS:
            signal.signal(number, lambda *_: callback())

    def describe_exit(self, status: int) -> str:
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"

    def loop_class(self) -> type[asyncio.BaseEventLoop]:
        return asyncio.SelectorEventLoop


def _restore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)

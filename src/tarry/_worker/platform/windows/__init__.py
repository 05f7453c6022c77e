"""Windows: Job Objects, pipes and console events."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial

assert sys.platform == "win32"

from tarry import _win32
from tarry._worker.platform.interface import ChildSide, ProcessStarter, System
from tarry._worker.platform.permits import PermitTaker
from tarry._worker.platform.windows.processes import (
    KILLED,
    STOP_PIPE,
    PipePair,
    WindowsStarter,
    inherit,
)

_SIGNALS = (signal.SIGINT, signal.SIGBREAK, signal.SIGTERM)
_CRASHES = {
    0xC0000005: "access violation",
    0xC0000017: "out of memory",
    0xC000001D: "illegal instruction",
    0xC0000094: "division by zero",
    0xC00000FD: "stack overflow",
    0xC000013A: "Ctrl-C or Ctrl-Break",
    0xC0000374: "corrupt heap",
    0xC0000409: "abort",
}


class WindowsSystem(System):
    def starter(self, arguments: Sequence[str]) -> ProcessStarter:
        return WindowsStarter(arguments)

    def connect(self, handles: str, slots: str) -> ChildSide:
        _ignore_console()
        commands, events, *rest = inherit(handles)
        permits = PermitTaker(partial(_win32.read_ready, rest[0])) if rest else None
        return ChildSide(PipePair(commands, events), permits, int(slots))

    def on_stop_request(self, callback: Callable[[], None]) -> None:
        if not (handle := os.environ.pop(STOP_PIPE, None)):
            for number in _SIGNALS:
                signal.signal(number, lambda *_: callback())
            return
        _ignore_console()  # the parent gets the same events, and passes them on
        signal.signal(signal.SIGTERM, lambda *_: callback())  # only this process can raise it
        (requests,) = inherit(handle)

        def read() -> None:
            while os.read(requests, 1):
                callback()

        threading.Thread(target=read, name="tarry stop requests", daemon=True).start()

    def describe_exit(self, status: int) -> str:
        if status == KILLED:
            return "was killed"
        if status < 0x80000000:
            return f"exited with status {status}"
        reason = f" ({_CRASHES[status]})" if status in _CRASHES else ""
        return f"crashed with status 0x{status:08X}{reason}"

    def loop_class(self) -> type[asyncio.BaseEventLoop]:
        # Only the proactor loop can start programs, but some drivers need the other one.
        chosen = asyncio.new_event_loop()
        chosen.close()
        if isinstance(chosen, asyncio.SelectorEventLoop):
            return asyncio.SelectorEventLoop
        return asyncio.ProactorEventLoop


def _ignore_console() -> None:
    """Ctrl-Break reaches every process of a console, even one in a process group of its own."""
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)

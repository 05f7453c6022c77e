"""Raising `SoftTimeout` inside a running job."""

import asyncio
import contextlib
import signal
import sys
import threading
import types
from collections.abc import Awaitable, Generator, Iterator
from typing import Any

from tarry._errors import SoftTimeout

# asyncio's own code, such as TaskGroup, stops what it waits for only on a CancelledError.
_InTask: type[SoftTimeout] = type("SoftTimeout", (SoftTimeout, asyncio.CancelledError), {})


def _error(seconds: float, kind: type[SoftTimeout] = SoftTimeout) -> SoftTimeout:
    return kind(f"the soft timeout of {seconds:g} s has passed")


@contextlib.contextmanager
def on_main_thread(seconds: float, error: Exception | None = None) -> Iterator[None]:
    """A signal also interrupts a blocking call. It is not SIGALRM, which the job may need."""
    armed = True

    def handle(*_: object) -> None:
        if armed:
            raise error or _error(seconds)

    if sys.platform == "win32":  # no other signal ends a `time.sleep` there
        signal.signal(signal.SIGINT, handle)
        timer = threading.Timer(seconds, signal.raise_signal, (signal.SIGINT,))
    else:
        signal.signal(signal.SIGUSR1, handle)
        main = threading.get_ident()
        timer = threading.Timer(seconds, signal.pthread_kill, (main, signal.SIGUSR1))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        armed = False  # the handler stays, because the signal may already be on its way
        timer.cancel()


@types.coroutine
def in_task(awaitable: Awaitable[Any], seconds: float) -> Generator[Any, Any, Any]:
    """Await `awaitable`. After `seconds`, raise `SoftTimeout` at the place where it waits.

    asyncio can interrupt a wait only with `CancelledError`, so this replaces that error.
    """
    task, inner, due = asyncio.current_task(), awaitable.__await__(), False
    assert task is not None

    def interrupt() -> None:
        nonlocal due
        due = task.cancel()

    timer = asyncio.get_running_loop().call_later(seconds, interrupt)
    try:
        waits_for = next(inner)
        while True:
            try:
                sent = yield waits_for
            except BaseException as error:
                if due and isinstance(error, asyncio.CancelledError):
                    due = False
                    if not task.uncancel():  # unless the job has really been cancelled as well
                        error = _error(seconds, _InTask)
                waits_for = inner.throw(error)
            else:
                waits_for = inner.send(sent)
    except StopIteration as stop:
        return stop.value
    finally:
        timer.cancel()

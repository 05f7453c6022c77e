"""Keeping locks and threads usable after a fork, and after gevent patches the process.

Both events make per-process state useless. A forked child has none of its parent's threads. A lock
that was made before gevent's patch blocks the whole process, not one greenlet. So:

- An object makes its locks, events, queues and thread-locals in `after_fork`, and registers itself
  with `reset_after_fork`.
- Code writes `time.sleep(...)`. `from time import sleep` would keep the unpatched function.
- Background threads are started with `start_thread`.
- A long wait inside C code goes through `run_blocking`.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import Context
from functools import cache
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Resettable(Protocol):
    def after_fork(self) -> None: ...


class Joinable(Protocol):
    """A thread, or under gevent a greenlet."""

    def join(self, timeout: float | None = None) -> None: ...


_objects: weakref.WeakSet[Resettable] = weakref.WeakSet()
_greenlets: set[Any] = set()


def reset_after_fork(target: Resettable) -> None:
    """Have `target.after_fork()` called in each forked child, and once after gevent's patch."""
    _objects.add(target)


def uses_gevent() -> bool:
    """Whether gevent has replaced this process's threads with greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    # Another thread may be in the middle of importing the module.
    is_patched = getattr(monkey, "is_module_patched", None)
    return bool(is_patched and is_patched("threading"))


_reset_for_gevent = uses_gevent()


def reset_if_patched() -> None:
    """Reset all registered objects if gevent has patched the process since the last call.

    `gunicorn -k gevent --preload` imports the app, forks, and only then patches. So each way into
    the library calls this before it takes a lock.
    """
    global _reset_for_gevent
    if "gevent.monkey" in sys.modules and not _reset_for_gevent and uses_gevent():
        _reset_for_gevent = True
        _reset_all()


def start_thread(name: str, work: Callable[[], object]) -> Joinable | None:
    """Run `work` on a daemon thread, in an empty context. None if no thread can be started.

    No thread can be started while the interpreter exits.

    Under gevent the thread is a greenlet, and a greenlet survives a fork. The child ends it by
    raising `GreenletExit` in it. So the clean-up code in `work` can run in a forked child. There it
    must not send anything on a connection that it shares with the parent.
    """
    if uses_gevent():
        greenlet = _background_greenlet().spawn(work)
        greenlet.name = name
        _greenlets.add(greenlet)
        greenlet.rawlink(_greenlets.discard)
        started: Joinable = greenlet
        return started
    thread = threading.Thread(target=Context().run, args=(work,), name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


@cache
def _background_greenlet() -> Any:
    base = sys.modules["gevent"].Greenlet

    def switch(self: Any, *args: Any) -> Any:
        # In a forked child, a wake-up from before the fork comes earlier than the `kill`.
        return base.switch(self, *args) if self in _greenlets else self.throw()

    return type("BackgroundGreenlet", (base,), {"switch": switch})


def run_blocking(function: Callable[..., T], *args: Any) -> T:
    """Call a function that waits inside C code. Under gevent, other greenlets run meanwhile.

    The function then runs on a real thread, so it must not use gevent's sockets.
    """
    if not uses_gevent():
        return function(*args)

    def call() -> tuple[Any, Exception | None]:
        try:
            return function(*args), None
        except Exception as error:  # gevent would print it
            return None, error

    result: T
    result, error = sys.modules["gevent"].get_hub().threadpool.spawn(call).get()
    if error:
        raise error
    return result


def _reset_all() -> None:
    for target in list(_objects):
        target.after_fork()


def _after_fork_in_child() -> None:
    while _greenlets:
        _greenlets.pop().kill(block=False)
    _reset_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)

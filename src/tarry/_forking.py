"""Resetting per-process state in a forked child, which inherits no threads."""

import os
import weakref
from typing import Protocol


class Resettable(Protocol):
    def after_fork(self) -> None: ...


_objects: weakref.WeakSet[Resettable] = weakref.WeakSet()


def reset_after_fork(target: Resettable) -> None:
    """Have `target.after_fork()` called in each forked child, for as long as it lives."""
    _objects.add(target)


def _reset_all() -> None:
    for target in list(_objects):
        target.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)

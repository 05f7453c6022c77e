"""What a process keeps in memory about one store."""

import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from tarry._core.core import Core
from tarry._forking import reset_after_fork, reset_if_patched
from tarry._stores.contract import Store


class StoreState(Protocol):
    store: Store

    def close(self) -> None: ...


A = TypeVar("A", bound=StoreState)


class PerProcess(Generic[A]):
    """Made at first use, and anew after a fork, a `close` or a test's change of store."""

    def __init__(self, core: Core, make: Callable[[Store], A]) -> None:
        self.core, self._make = core, make
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._mutex = threading.Lock()
        self._current: A | None = None

    def get(self) -> A:
        reset_if_patched()
        current = self._current
        if current is not None and current.store is self.core.opened:
            return current
        with self._mutex:
            store, old = self.core.store, self._current
            if old is not None and old.store is store:
                return old
            self._current = current = self._make(store)
        if old is not None:
            old.close()
        return current

    def close(self) -> None:
        with self._mutex:
            old, self._current = self._current, None
        if old is not None:
            old.close()

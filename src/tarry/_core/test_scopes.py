"""The parts of a test run, such as one class or one test, and the stores that belong to them.

This is for an app that moves to a test's store by itself, as Django's does. A scope starts with
a copy of the store around it, and its changes end with it. Django treats its database likewise.
"""

import threading
from collections.abc import Callable

from tarry._core.core import Core
from tarry._stores.sql.sqlite.store import IsolatedStore

# A framework's hooks that only tests need. `tarry.testing` calls each, perhaps many times.
installers: list[Callable[[], None]] = []

_scopes: list[dict[Core, "ScopedStore"]] = [{}]
_lock = threading.Lock()


class ScopedStore(IsolatedStore):
    """The store of one scope."""


def install_hooks() -> None:
    for install in installers:
        install()


def enter() -> None:
    _scopes.append({})


def leave() -> None:
    """End the innermost scope. If none was entered, empty the outermost one."""
    with _lock:
        ended = _scopes.pop()
        if not _scopes:
            _scopes.append({})
    for store in ended.values():
        store.close()


def store_of(core: Core) -> ScopedStore:
    """Return the app's store in the innermost scope. It is made on first use."""
    with _lock:
        if core not in _scopes[-1]:
            store = ScopedStore(core.namespace)
            if outer := next((s[core] for s in reversed(_scopes) if core in s), None):
                outer._database.read(lambda source: store._database.read(source.backup))
            _scopes[-1][core] = store
        return _scopes[-1][core]

"""The project's one app, made from settings.TARRY."""

import inspect
import os
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models.signals import post_migrate

from tarry._app import App
from tarry._core import test_scopes
from tarry._core.core import Core
from tarry._errors import ConfigError
from tarry._stores.contract import Store
from tarry.contrib.django import _user
from tarry.contrib.django._connections import JobConnections, open_transaction
from tarry.contrib.django._django_internals import is_test_run
from tarry.contrib.django._test_hooks import follow_transactions, isolate_tests
from tarry.contrib.django._url import url_of

_DJANGO_ONLY_KEYS = ("DATABASE", "IMPORTS")


class _ProjectCore(Core):
    """Uses a store in memory during Django's tests, so that no real worker runs their jobs.

    The test runner starts after the app is made, so each use checks again.
    """

    _isolated_store: Store | None  # from `testing.isolated`
    _in_tests = False

    @property
    def test_store(self) -> Store | None:
        if not self._in_tests and is_test_run():
            self._in_tests = True
            isolate_tests()
            test_scopes.install_hooks()
        return self._isolated_store or (test_scopes.store_of(self) if self._in_tests else None)

    @test_store.setter
    def test_store(self, store: Store | None) -> None:
        self._isolated_store = None if isinstance(store, test_scopes.ScopedStore) else store

    @property
    def store(self) -> Store:
        return self.test_store or super().store


class _ProjectApp(App):
    _core_type = _ProjectCore


def options() -> dict[str, Any]:
    given = getattr(settings, "TARRY", {})
    if not isinstance(given, Mapping):
        raise ConfigError(f"settings.TARRY must be a dict, not {type(given).__name__}")
    found = {str(key).upper(): value for key, value in given.items()}
    known = [*_DJANGO_ONLY_KEYS, *map(str.upper, inspect.signature(App).parameters)]
    if unknown := found.keys() - known:
        raise ConfigError(f"settings.TARRY has no {min(unknown)!r}; there are {', '.join(known)}")
    return found


@cache
def project_app() -> App:
    given = options()
    url, alias = given.get("URL") or os.environ.get("TARRY_URL"), given.get("DATABASE")
    if alias is None and not url:
        alias = DEFAULT_DB_ALIAS
    if alias is not None and alias not in connections:
        raise ConfigError(f"settings.TARRY names the DATABASE {alias!r}, which is not in DATABASES")
    arguments = {key.lower(): value for key, value in given.items() if key not in _DJANGO_ONLY_KEYS}
    arguments["url"] = url or url_of(connections[alias])
    app = _ProjectApp(**arguments)

    core = app._core
    core.carried.scope = JobConnections
    _user.carry(core.carried)
    if alias is not None:
        app._engine.open_transaction = partial(open_transaction, app._engine, alias)
        test_scopes.installers.append(partial(follow_transactions, app._engine, alias))
        if core.migrate:
            post_migrate.connect(partial(_migrate, core, alias), weak=False)
    return app


def _migrate(core: Core, alias: str, using: str, **_: object) -> None:
    """Make the tables now. On SQLite, first use may come while a request holds the write lock."""
    if using == alias:
        core.store.migrate()

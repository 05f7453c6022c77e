"""A private store for one test, and its clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from tarry._app import App
from tarry._core import checks
from tarry._errors import ConfigError, InvalidArgument
from tarry._stores.contract import JOBS_CHANNEL
from tarry._stores.sql.sqlite import SQLiteStore
from tarry._stores.sql.sqlite.store import IsolatedStore


@contextmanager
def isolated(app: App) -> Iterator[App]:
    """Point the app at a new, empty store in memory for the length of the block."""
    with app._core.replaced(IsolatedStore(app._core.namespace)):
        yield app


class Clock:
    """The clock of an app's SQLite or memory store, as this process sees it. It keeps ticking."""

    def __init__(self, app: App) -> None:
        store = app._core.store
        if not isinstance(store, SQLiteStore):
            raise ConfigError(
                f"the clock of {store.description} cannot be moved: use isolated(app)"
            )
        self._store, self._schedules = store, app.schedules

    def now(self) -> datetime:
        return checks.moment(self._store.now())

    def advance(self, by: checks.Duration) -> None:
        self._schedules._start()  # or they would begin after the ticks that this passes
        self._store.dialect.clock_offset += checks.seconds(by, "the time to advance")
        self._store.publish(JOBS_CHANNEL)

    def move_to(self, when: datetime) -> None:
        ahead = checks.instant(when, "the time to move to") - self._store.now()
        if ahead < 0 and self._store.count():
            raise InvalidArgument("the clock cannot go back once the store has jobs")
        self._store.dialect.clock_offset += ahead
        self._schedules._start()
        self._store.publish(JOBS_CHANNEL)

"""A private store for one test, and its clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from tarry._app import App
from tarry._core import checks, test_scopes
from tarry._errors import ConfigError, InvalidArgument
from tarry._stores.contract import JOBS_CHANNEL
from tarry._stores.sql.sqlite import SQLiteStore
from tarry._stores.sql.sqlite.store import IsolatedStore


@contextmanager
def isolated(app: App) -> Iterator[App]:
    """Point the app at a new, empty store in memory for the length of the block.

    The cache, files and broker use that store too. It accepts any `connection=`. Only a rollback
    of Django's `atomic()` drops a job from it.

    Args:
        app: The app to isolate. The `with` statement also gives it as its value.

    Example:
        with isolated(app):
            remind.enqueue(7)
            assert_enqueued(remind, booking=7)
    """
    test_scopes.install_hooks()
    with app._core.replaced(IsolatedStore(app._core.namespace)):
        yield app


class Clock:
    """The clock of an app's SQLite or memory store, as this process sees it. It keeps ticking.

    Moving it does not change `datetime.now()`, and runs no job. Call `drain` for that.

    Args:
        app: The app. Make the clock inside `isolated(app)`, because it belongs to one store.

    Raises:
        ConfigError: The app's store is on a server.

    Example:
        remind.using(delay=3600).enqueue(7)
        Clock(app).advance(3600)
        drain(app)
    """

    def __init__(self, app: App) -> None:
        store = app._core.store
        if not isinstance(store, SQLiteStore):
            raise ConfigError(
                f"the clock of {store.description} cannot be moved: use isolated(app)"
            )
        self._store, self._schedules = store, app.schedules

    def now(self) -> datetime:
        """Return the store's time, in UTC."""
        return checks.moment(self._store.now())

    def advance(self, by: checks.Duration) -> None:
        """Move the clock forward by a number of seconds or a `timedelta`.

        Raises:
            InvalidArgument: The duration is negative.
        """
        self._schedules._start()  # or they would begin after the ticks that this passes
        self._store.dialect.clock_offset += checks.seconds(by, "the time to advance")
        self._store.publish(JOBS_CHANNEL)

    def move_to(self, when: datetime) -> None:
        """Set the clock to `when`. It can go back only while the store has no job.

        Raises:
            InvalidArgument: `when` has no time zone, or is too early.
        """
        ahead = checks.instant(when, "the time to move to") - self._store.now()
        if ahead < 0 and self._store.count():
            raise InvalidArgument("the clock cannot go back once the store has jobs")
        self._store.dialect.clock_offset += ahead
        self._schedules._start()
        self._store.publish(JOBS_CHANNEL)

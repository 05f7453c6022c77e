"""Putting an app together."""

from collections.abc import Sequence

from tarry._app.broker import BrokerMethods
from tarry._app.cache import CacheMethods
from tarry._app.cron import CronMethods
from tarry._app.guards import GuardMethods
from tarry._app.jobs import JobMethods
from tarry._app.tasks import TaskMethods
from tarry._core import checks
from tarry._core.checks import Duration
from tarry._core.core import Core
from tarry._files.files import Files
from tarry._jobs.features import FEATURES
from tarry._jobs.state.engine import Engine
from tarry._stores.common.url import redact
from tarry._worker.embedded import Worker
from tarry._worker.settings import GRACE, LEASE, THREADS, WorkerSettings, queue_names


class App(TaskMethods, JobMethods, CronMethods, GuardMethods, CacheMethods, BrokerMethods):
    """Tasks, and the store that holds their jobs. Making one opens no connection.

    Without `url` it uses $TARRY_URL, or else the SQLite file tarry.db in the current folder.
    """

    _core_type = Core

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        timeout: Duration = 10,
        migrate: bool = True,
        max_finished: int = 1_000_000,
        encryption_keys: Sequence[str | bytes] = (),
        files: str | None = None,
        max_file_size: int = 1 << 30,
        cache_url: str | None = None,
        max_cache_size: int = 256 << 20,
        max_local_cache_size: int = 32 << 20,
        broker: str | None = None,
    ) -> None:
        self._core = self._core_type(url, namespace, timeout, migrate, encryption_keys)
        self._engine = engine = Engine(self._core, checks.whole(max_finished, "max_finished", 0))
        self._handlers = {}
        self.files = Files(engine, files, max_file_size)
        engine.features += [feature(engine) for feature in FEATURES]
        self._set_up_cron()
        self._set_up_guards()
        self._set_up_cache(cache_url, max_cache_size, max_local_cache_size)
        self._set_up_broker(broker)

    def worker(
        self,
        *,
        queues: str | Sequence[str] | None = None,
        strict: bool = False,
        threads: int = THREADS,
        grace: Duration = GRACE,
        lease: Duration = LEASE,
        cron: bool = True,
    ) -> Worker:
        """A worker on threads of this process, for the length of a `with` or `async with` block."""
        settings = WorkerSettings(
            queues=queue_names(queues),
            strict=strict,
            threads=threads,
            grace=checks.seconds(grace, "grace"),
            lease=checks.seconds(lease, "lease"),
            cron=cron,
        )
        return Worker(self._engine, settings)

    def close(self) -> None:
        """Close the app's connections. Using it again opens new ones."""
        for feature in self._engine.features:
            feature.close()
        if self._core.opened:
            self._core.opened.close()

    async def aclose(self) -> None:
        await self._core.offload(self.close)

    def __repr__(self) -> str:
        return f"<App {redact(self._core.url)}>"

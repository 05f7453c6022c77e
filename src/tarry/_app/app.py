"""Putting an app together."""

from collections.abc import Sequence
from functools import partial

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
from tarry._jobs.engine import Engine
from tarry._jobs.features import completion
from tarry._jobs.features.batches import Batches
from tarry._jobs.features.dependencies import Dependencies
from tarry._jobs.features.early_pruning import EarlyPruning
from tarry._jobs.features.files import FileReferences
from tarry._jobs.features.limits import Limits
from tarry._jobs.features.on_failure import FailureCallbacks
from tarry._jobs.features.steps import Steps
from tarry._jobs.features.unique import UniqueKeys
from tarry._jobs.features.unknown import UnknownTasks
from tarry._stores.urls import redact
from tarry._worker.embedded import Worker
from tarry._worker.settings import GRACE, LEASE, THREADS, Settings, queue_names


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
        engine.timers.handlers[completion.TIMER] = partial(completion.settle, engine)
        engine.features += [
            UnknownTasks(engine),
            Limits(engine),
            UniqueKeys(engine),
            Batches(engine),
            Dependencies(engine),
            Steps(),
            EarlyPruning(engine),
            FileReferences(),
            FailureCallbacks(engine),
        ]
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
        settings = Settings(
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

"""Putting an app together."""

from collections.abc import Sequence
from typing import Any, Literal

from tarry._app.broker import BrokerMethods
from tarry._app.cache import CacheMethods
from tarry._app.guards import GuardMethods
from tarry._app.hooks import HookMethods
from tarry._app.jobs import JobMethods
from tarry._app.operating import OperatingMethods
from tarry._app.tasks import TaskMethods
from tarry._core import checks
from tarry._core.checks import Duration
from tarry._core.core import Core
from tarry._errors import ConfigError, InvalidArgument
from tarry._files.files import Files
from tarry._jobs.api.limits import Limits
from tarry._jobs.api.options import TaskOptions
from tarry._jobs.features import FEATURES
from tarry._jobs.model.policy import Policy
from tarry._jobs.runtime.outcome_log import log_raised, log_stored_error
from tarry._jobs.state.engine import Engine
from tarry._stores.common.url import redact
from tarry._worker.embedded import Worker
from tarry._worker.settings import GRACE, LEASE, THREADS, WorkerSettings, queue_names


class App(
    TaskMethods,
    HookMethods,
    JobMethods,
    OperatingMethods,
    GuardMethods,
    CacheMethods,
    BrokerMethods,
):
    """Your tasks, and the store that holds their jobs. Making one opens no connection.

    Args:
        url: The store. The default is $TARRY_URL, or else the SQLite file tarry.db in the current
            folder.
        namespace: Keeps this app's data apart from other apps on the same store. The default is
            $TARRY_NAMESPACE, or else "default".
        timeout: How long a call waits for the store before it raises `StoreUnavailable`.
        migrate: Whether the first use may create or upgrade the schema.
        max_finished: How many ended jobs to keep in each state. Older ones are pruned early.
        encryption_keys: Keys that encrypt arguments, results, files and cached values. The first
            is used to write, and all of them to read.
        files: An fsspec URL for the contents of files. The default is the store.
        max_file_size: The largest `File`, in bytes.
        cache_url: Another store, for the cache only.
        max_cache_size: The size of the shared cache, in bytes.
        max_local_cache_size: The size of the cache inside each process, in bytes.
        broker: A RabbitMQ or Kafka URL, for tasks that have `via="broker"`.
        task_defaults: Options for every task that does not give its own.

    Raises:
        ConfigError: The URL, the namespace or a key cannot work.
        InvalidArgument: Another argument has a wrong type or value.

    Example:
        app = tarry.App("postgresql://localhost/clinic", task_defaults={"attempts": 5})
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
        task_defaults: TaskOptions | None = None,
    ) -> None:
        self._core = self._core_type(url, namespace, timeout, migrate, encryption_keys)
        self._engine = engine = Engine(self._core, checks.whole(max_finished, "max_finished", 0))
        self._handlers = {}
        self.limits = Limits(engine)
        self.files = Files(engine, files, max_file_size)
        engine.features += [feature(engine) for feature in FEATURES]
        engine.outcome_listeners.append(log_raised)
        engine.error_listeners.append(log_stored_error)
        self._set_up_cron()
        self._set_up_guards()
        self._set_up_cache(cache_url, max_cache_size, max_local_cache_size)
        self._set_up_broker(broker)
        engine.tasks.defaults = _checked_defaults(task_defaults or {})

    def worker(
        self,
        *,
        queues: str | Sequence[str] | None = None,
        strict: bool = False,
        threads: int = THREADS,
        grace: Duration = GRACE,
        lease: Duration = LEASE,
        cron: bool = True,
        loop: Literal["own", "current"] = "own",
    ) -> Worker:
        """Return a worker that runs on threads of this process, inside `with` or `async with`.

        It cannot isolate jobs or stop a sync job at its timeout. `tarry worker` can.

        Args:
            queues: The queues to serve. The default is all of them.
            strict: Serve a queue only while those before it are empty.
            threads: How many jobs run at once, sync or async.
            grace: How long running jobs get to finish at the end of the block.
            lease: After this long without a heartbeat, other workers take its jobs.
            cron: Whether it fires schedules.
            loop: With "current", async jobs run on the event loop of the `async with`, and can
                use its open connections. With "own" they run on a loop on another thread.

        Raises:
            ConfigError: The options cannot work together, or the store refuses the login.

        Example:
            async with app.worker(loop="current"):
                await serve()
        """
        if loop not in ("own", "current"):
            raise ConfigError(f"loop must be 'own' or 'current', got {loop!r}")
        settings = WorkerSettings(
            queues=queue_names(queues),
            strict=strict,
            threads=threads,
            grace=checks.seconds(grace, "grace"),
            lease=checks.seconds(lease, "lease"),
            cron=cron,
        )
        return Worker(self._engine, settings, loop == "current")

    def close(self) -> None:
        """Close the app's connections. Using it again opens new ones."""
        for feature in self._engine.features:
            feature.close()
        if self._core.opened:
            self._core.opened.close()

    async def aclose(self) -> None:
        """The async form of `close`."""
        await self._core.offload(self.close)

    def __repr__(self) -> str:
        return f"<App {redact(self._core.url)}>"


def _checked_defaults(defaults: TaskOptions) -> dict[str, Any]:
    if own := sorted(defaults.keys() & {"name", "aliases"}):
        raise InvalidArgument(f"task_defaults cannot have {own[0]!r}, which belongs to one task")
    if unknown := sorted(defaults.keys() - TaskOptions.__optional_keys__):
        raise InvalidArgument(f"task_defaults has {unknown[0]!r}, which is not a task option")
    Policy(defaults)
    return dict(defaults)

"""`on_failure=`, `on_cancel=` and `@app.on_failure`.

Each callback runs as a job of its own, which is stored in the transaction that ends its job.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from tarry._core import callables
from tarry._core.ids import new_id
from tarry._errors import InvalidArgument, TarryError
from tarry._jobs.features import tags
from tarry._jobs.model import payload
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.current import CURRENT_RUN
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.status import JobStatus, read_row, status_of
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, NewJob, State

_APP_CALLBACK = "tarry.on_failure."


class _TaskCallbacks(NamedTuple):
    """The names of the tasks that call a task's callbacks."""

    on_failure: str | None
    on_cancel: str | None


class CallbackMetadata(FeatureMetadata):
    on_cancel: str | None = None  # stored, because a process that knows no task can cancel a job
    callback_jobs: list[str] = msgspec.field(default_factory=list)  # made when it last ended


class Callbacks(JobFeature):
    options = frozenset({"on_failure", "on_cancel"})
    batched_fields = frozenset({"on_cancel", "callback_jobs"})

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._for_any_failure: list[str] = []

    def configure(self, task: Definition, options: Mapping[str, Any]) -> None:
        def define(option: str) -> str | None:
            if options.get(option) is None:
                return None
            return self._define(option, options[option], [f"{n}:{option}" for n in task.names])

        callbacks = _TaskCallbacks(define("on_failure"), define("on_cancel"))
        if any(callbacks):
            task.add_settings(callbacks)
            task.has_metadata |= callbacks.on_cancel is not None

    def add_for_any_failure(self, callback: Callable[[JobStatus], Any], name: str) -> None:
        unique = _APP_CALLBACK + name
        while unique in self._for_any_failure:
            unique += "+"
        self._for_any_failure.append(self._define("on_failure", callback, [unique]))

    def _define(self, option: str, callback: Callable[[JobStatus], Any], names: list[str]) -> str:
        if not callable(callback):
            raise InvalidArgument(f"{option} must be a function, got {callback!r}")
        engine = self._engine

        def status(job_id: str) -> JobStatus:
            return status_of(engine, read_row(engine, job_id))

        def call_back(job_id: str) -> None:
            callables.finish(callback(status(job_id)), CURRENT_RUN.get()._job_loop)

        async def acall_back(job_id: str) -> None:
            await callback(await engine.core.offload(status, job_id))

        for taken in names:
            engine.tasks.pop(taken, None)
        function = acall_back if callables.is_async(callback) else call_back
        options = {"name": names[0], "aliases": names[1:], "attempts": 5}
        return engine.tasks.define(function, options, internal=True).name

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        if task and (own := task.settings(_TaskCallbacks)):
            metadata.of(CallbackMetadata).on_cancel = own.on_cancel

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        if job.row.state is not State.SUCCEEDED and (names := self._callbacks_of(job)):
            ids = [self._enqueue(tx, job, name) for name in names]
            job.metadata.of(CallbackMetadata).callback_jobs = ids

    def _callbacks_of(self, job: LoadedJob) -> list[str]:
        task = self._engine.tasks.get(job.row.task)
        own = (task.settings(_TaskCallbacks) if task else None) or _TaskCallbacks(None, None)
        if job.row.state is State.CANCELLED:
            name = own.on_cancel if task else job.metadata.of(CallbackMetadata).on_cancel
            return [name] if name else []
        # If such a callback's own failure called it again, that would never end.
        for_any = [] if job.row.task.startswith(_APP_CALLBACK) else self._for_any_failure
        return [*filter(None, [own.on_failure]), *for_any]

    def _enqueue(self, tx: JobTransaction, job: LoadedJob, name: str) -> str:
        row, core = job.row, self._engine.core
        try:
            context = payload.unpack(core, tx.payload(job)).context
        except TarryError:
            context = None
        call = core.cipher.seal(
            msgspec.json.encode({"args": {"job_id": row.id}, "context": context})
        )
        # It carries the job's context, so it needs the same release as the job.
        new = NewJob(
            new_id(), name, row.queue, row.priority, call, min_format=min(row.min_format, 2)
        )
        callback = LoadedJob(new.row(tx.now))
        callback.metadata.tags = job.metadata.tags
        tx.add(callback)
        tags.index(tx, callback)
        return new.id

    def pinned(self, jobs: Sequence[LoadedJob]) -> set[str]:
        """A callback reads its job's status when it runs."""
        owners = {i: j.row.id for j in jobs for i in j.metadata.of(CallbackMetadata).callback_jobs}
        rows = self._engine.core.store.get(owners) if owners else {}
        return {owners[row.id] for row in rows.values() if row.state not in FINAL}

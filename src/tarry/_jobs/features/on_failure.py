"""`on_failure=`: the callback runs as a job of its own, which is stored when its job fails."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from tarry._core.ids import new_id
from tarry._errors import InvalidArgument, TarryError
from tarry._jobs.model import payload
from tarry._jobs.model.definition import Definition
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.status import JobStatus, read_row, status_of
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import NewJob, State

_SUFFIX = ":on_failure"


class _OnFailure(NamedTuple):
    task: str  # the name of the task that calls the callback


class FailureCallbacks(JobFeature):
    options = frozenset({"on_failure"})

    def configure(self, task: Definition, options: Mapping[str, Any]) -> None:
        if (callback := options.get("on_failure")) is None:
            return
        if not callable(callback):
            raise InvalidArgument(f"on_failure must be a function, got {callback!r}")
        engine = self._engine

        def status(job_id: str) -> JobStatus:
            return status_of(engine, read_row(engine, job_id))

        def on_failure(job_id: str) -> None:
            callback(status(job_id))

        async def aon_failure(job_id: str) -> None:
            await callback(await engine.core.offload(status, job_id))

        name, *aliases = names = [name + _SUFFIX for name in task.names]
        for taken in names:
            engine.tasks.pop(taken, None)
        function = aon_failure if inspect.iscoroutinefunction(callback) else on_failure
        engine.tasks.define(function, {"name": name, "aliases": aliases, "attempts": 5})
        task.add_settings(_OnFailure(name))

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        row, core = job.row, self._engine.core
        task = self._engine.tasks.get(row.task) if row.state is State.FAILED else None
        if task is None or (callback := task.settings(_OnFailure)) is None:
            return
        try:
            context = payload.unpack(core, row.payload).context
        except TarryError:
            context = None
        call = core.cipher.seal(
            msgspec.json.encode({"args": {"job_id": row.id}, "context": context})
        )
        new = NewJob(new_id(), callback.task, row.queue, row.priority, call)
        tx.add(LoadedJob(new.row(tx.now)))

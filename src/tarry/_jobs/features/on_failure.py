"""A task's `on_failure` runs as a job of its own, stored in the change that fails the job."""

import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from tarry._core.ids import new_id
from tarry._errors import TarryError
from tarry._jobs import payload
from tarry._jobs.change import Change, Entry
from tarry._jobs.definition import Definition
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Feature
from tarry._jobs.job import Job
from tarry._jobs.status import JobStatus
from tarry._stores.contract import NewJob, State


def _name(task: str) -> str:
    return f"{task}:on_failure"


def register(engine: Engine, task: Definition, callback: Callable[[JobStatus], Any]) -> None:
    def on_failure(job_id: str) -> None:
        callback(Job(engine, job_id).status())

    async def aon_failure(job_id: str) -> None:
        await callback(await Job(engine, job_id).astatus())

    function = aon_failure if inspect.iscoroutinefunction(callback) else on_failure
    name, *aliases = names = [_name(name) for name in task.names]
    for taken in names:
        engine.tasks.pop(taken, None)
    engine.define(function, {"name": name, "aliases": aliases, "attempts": 5})


class FailureCallbacks(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def ended(self, change: Change, job: Entry) -> None:
        row, core = job.row, self._engine.core
        task = self._engine.tasks.get(row.task)
        if row.state is not State.FAILED or task is None or task.policy.on_failure is None:
            return
        try:
            context = payload.unpack(core, row.payload).context
        except TarryError:
            context = None
        call = core.cipher.seal(
            msgspec.json.encode({"args": {"job_id": row.id}, "context": context})
        )
        new = NewJob(new_id(), _name(task.name), row.queue, row.priority, call)
        change.add(Entry(new.row(change.now)))

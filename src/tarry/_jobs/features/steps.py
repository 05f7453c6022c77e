"""The stored values of a job's finished steps."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tarry._codec import Codec, ValueCodec
from tarry._jobs.change import Change, Entry
from tarry._jobs.feature import Feature
from tarry._stores.contract import JobRow, State

MAX_STEPS = 1000


def record_key(job_id: str, name: str) -> str:
    return f"step/{job_id}/{name}"


def codec_for(codec: Codec, function: Callable[..., Any]) -> ValueCodec:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    if inspect.isfunction(function) or inspect.ismethod(function):
        return codec.signature(function, function.__name__).result
    return codec.value(function if isinstance(function, type) else Any)


def save(change: Change, job: Entry, name: str, data: bytes) -> None:
    if name not in job.notes.steps:
        job.notes.steps.append(name)
    change.tx.put(record_key(job.row.id, name), data)
    change.save(job)


class Steps(Feature):
    def ended(self, change: Change, job: Entry) -> None:
        if job.row.state is State.SUCCEEDED:  # nothing is left to resume
            self.pruning(change, job)

    def replayed(self, change: Change, job: Entry, was: JobRow) -> None:
        if was.state is State.SUCCEEDED:
            job.notes.steps = []

    def pruning(self, change: Change, job: Entry) -> None:
        for name in job.notes.steps:
            change.tx.delete(record_key(job.row.id, name))

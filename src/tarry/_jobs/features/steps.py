"""Steps: `run.step` stores a value, so that a later attempt does not repeat the work."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from tarry._codec import Codec, ValueCodec
from tarry._codec.annotations import scope_of, signature_of
from tarry._core.core import Core
from tarry._errors import InvalidArgument, TooLarge
from tarry._jobs.model.control import Abort
from tarry._jobs.model.metadata import FeatureMetadata
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobRow, State

MAX_STEPS = 1000


class StepMetadata(FeatureMetadata):
    finished: list[str] = msgspec.field(name="steps", default_factory=list)

    def add(self, name: str) -> None:
        if name not in self.finished:
            self.finished.append(name)


def record_key(job_id: str, name: str) -> str:
    return f"step/{job_id}/{name}"


def _codec_for(codec: Codec, function: Callable[..., Any]) -> ValueCodec:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    annotation: Any = function if isinstance(function, type) else Any
    if inspect.isfunction(function) or inspect.ismethod(function):
        annotation = signature_of(function).return_annotation
    scope = scope_of(function)
    # A library's function can return the application's classes too.
    packages = scope.packages() | codec.packages
    return ValueCodec(codec, annotation, scope, is_result=True, packages=packages)


def encode(core: Core, name: str, function: Callable[..., Any], value: object) -> bytes:
    try:
        return _codec_for(core.codec, function).encode(value, f"step {name!r}: the value")
    except (InvalidArgument, TooLarge) as error:
        raise Abort(str(error)) from error  # a retry would only repeat the step


def decode(core: Core, name: str, function: Callable[..., Any], stored: bytes) -> Any:
    return _codec_for(core.codec, function).decode(core.cipher.open(stored), f"step {name!r}")


class Steps(JobFeature):
    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        if job.row.state is State.SUCCEEDED:  # nothing is left to resume
            self.on_delete(tx, job)

    def on_replay(self, tx: JobTransaction, job: LoadedJob, was: JobRow) -> None:
        if was.state is State.SUCCEEDED:
            job.metadata.of(StepMetadata).finished = []

    def on_delete(self, tx: JobTransaction, job: LoadedJob) -> None:
        for name in job.metadata.of(StepMetadata).finished:
            tx.delete(record_key(job.row.id, name))

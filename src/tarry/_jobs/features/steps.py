"""Steps: `run.step` stores a value, so that a later attempt does not repeat the work."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from tarry._codec import Codec, ValueCodec
from tarry._codec.annotations import AnnotationScope, scope_of, signature_of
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
    if inspect.ismethod(function):
        function = function.__func__
    scope = scope_of(function)
    # A library's function can return the application's classes too.
    packages = frozenset(scope.packages() | codec.packages)
    is_annotated = inspect.isfunction(function) or inspect.isclass(function)
    if not scope.locals:
        if not is_annotated or function.__name__ == "<lambda>":
            return _lasting_codec(codec, None, packages)
        if "<locals>" not in function.__qualname__:  # the cache must not keep a closure alive
            return _lasting_codec(codec, function, packages)
    return _new_codec(codec, function if is_annotated else None, scope, packages)


@functools.lru_cache(1024)  # to make a codec takes longer than all the rest of a small step
def _lasting_codec(
    codec: Codec, function: Callable[..., Any] | None, packages: frozenset[str]
) -> ValueCodec:
    scope = AnnotationScope({}, {}) if function is None else scope_of(function)
    return _new_codec(codec, function, scope, packages)


def _new_codec(
    codec: Codec,
    function: Callable[..., Any] | None,
    scope: AnnotationScope,
    packages: frozenset[str],
) -> ValueCodec:
    annotation: Any = Any if function is None else function
    if inspect.isfunction(function):
        annotation = signature_of(function).return_annotation
    return ValueCodec(codec, annotation, scope, is_result=True, packages=packages)


def encode(core: Core, name: str, function: Callable[..., Any], value: object) -> bytes:
    try:
        return _codec_for(core.codec, function).encode(value, f"step {name!r}: the value")
    except (InvalidArgument, TooLarge) as error:
        raise Abort(str(error)) from error  # a retry would only repeat the step


def decode(core: Core, name: str, function: Callable[..., Any], stored: bytes) -> Any:
    return _codec_for(core.codec, function).decode(core.cipher.open(stored), f"step {name!r}")


class Steps(JobFeature):
    batched_fields = frozenset({"steps"})

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        if job.row.state is State.SUCCEEDED:  # nothing is left to resume
            self.on_delete(tx, job)

    def on_replay(self, tx: JobTransaction, job: LoadedJob, was: JobRow) -> None:
        if was.state is State.SUCCEEDED:
            job.metadata.of(StepMetadata).finished = []

    def on_delete(self, tx: JobTransaction, job: LoadedJob) -> None:
        for name in job.metadata.of(StepMetadata).finished:
            tx.delete(record_key(job.row.id, name))

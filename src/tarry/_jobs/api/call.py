"""A call: a task with its encoded arguments, which is not stored yet."""

from typing import Generic, TypeVar

from tarry._jobs.features import file_refs
from tarry._jobs.model import payload
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import NewJob

R = TypeVar("R", covariant=True)


class Call(Generic[R]):
    """A task with its arguments, from `prepare()`. Each time it is enqueued it makes a new job."""

    __slots__ = ("_engine", "_metadata", "_name", "_payload", "_plain", "_settings", "_task")

    def __init__(
        self,
        engine: Engine,
        name: str,
        task: Definition | None,
        args: bytes,
        settings: CallSettings,
    ) -> None:
        self._engine, self._name, self._task, self._settings = engine, name, task, settings
        self._payload = payload.pack(engine.core, name, settings.queue, args)
        self._metadata, self._plain = b"", True  # a plain call is stored by one insert
        expires = settings.expires_in is not None or settings.expires_at is not None
        if expires or settings.after or (task and task.has_metadata) or file_refs.MARKER in args:
            metadata = JobMetadata(settings.expires_at, settings.expires_in)
            if task:
                metadata.keep, metadata.hidden = task.keep, task.policy.hidden
            for feature in engine.features:
                feature.describe_call(task, args, settings, metadata)
            self._metadata, needs_hooks = metadata.encode()
            self._plain = not needs_hooks

    def _job(self, job_id: str) -> NewJob:
        settings = self._settings
        return NewJob(
            job_id, self._name, settings.queue, settings.priority, self._payload,
            settings.owner, self._metadata, settings.delay, settings.at,
        )  # fmt: skip

    def __repr__(self) -> str:
        return f"<Call of {self._name}>"

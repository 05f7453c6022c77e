"""A call: a task with its encoded arguments, which is not stored yet."""

from typing import Any, Generic, TypeVar

from tarry._jobs.features import file_refs, tags
from tarry._jobs.model import payload
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.status import arguments_of
from tarry._stores.contract import NewJob

R = TypeVar("R", covariant=True)


class Call(Generic[R]):
    """A task with its arguments and options, as `Task.prepare` returns it.

    Pass it to `App.enqueue_many`, `App.chain`, `App.batch` or `App.schedule`. Each time it is
    enqueued, it makes a new job.
    """

    __slots__ = (
        "_engine",
        "_metadata",
        "_min_format",
        "_name",
        "_payload",
        "_plain",
        "_settings",
        "_task",
    )

    def __init__(
        self,
        engine: Engine,
        name: str,
        task: Definition | None,
        args: bytes,
        settings: CallSettings,
    ) -> None:
        self._engine, self._name, self._task, self._settings = engine, name, task, settings
        self._payload, self._min_format = payload.pack_call(engine.core, name, settings.queue, args)
        self._metadata, self._plain = b"", True  # a plain call is stored by one insert
        expires = settings.expires_in is not None or settings.expires_at is not None
        all_tags = tags.with_inherited(settings.tags)
        if (
            expires
            or all_tags
            or settings.customized
            or (task and task.has_metadata)
            or file_refs.MARKER in args
        ):
            metadata = JobMetadata(settings.expires_at, settings.expires_in)
            metadata.timeout, metadata.attempts = settings.timeout, settings.attempts
            metadata.tags = all_tags
            if task:
                metadata.keep, metadata.hidden = task.keep, task.policy.hidden
            for feature in engine.features_with(Feature.describe_call):
                feature.describe_call(task, args, settings, metadata)
            self._metadata, needs_hooks = metadata.encode()
            self._plain = not (needs_hooks or metadata.keyed or metadata.group)
            features = engine.features_with(Feature.min_format)
            formats = [f.min_format(task, metadata) for f in features] if task else []
            is_new = all_tags or settings.key or settings.timeout or settings.attempts
            self._min_format = max([self._min_format, 2 if is_new else 1, *formats])

    @property
    def task(self) -> str:
        """The name of the task that it calls."""
        return self._name

    @property
    def queue(self) -> str:
        """The name of the queue that its job goes to."""
        return self._settings.queue

    @property
    def args(self) -> dict[str, Any]:
        """The arguments that it was given, by name, as the job will receive them."""
        return arguments_of(self._engine, self._name, self._payload)

    def _job(self, job_id: str) -> NewJob:
        settings = self._settings
        return NewJob(
            job_id, self._name, settings.queue, settings.priority, self._payload,
            settings.owner, self._metadata, settings.delay, settings.at, self._min_format,
        )  # fmt: skip

    def __repr__(self) -> str:
        return f"<Call of {self._name}>"

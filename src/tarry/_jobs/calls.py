"""A call: a task with encoded arguments and a place in line, not yet stored."""

import hashlib
from collections.abc import Iterable
from datetime import datetime
from typing import Generic, TypedDict, TypeVar

import msgspec

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument, TooLarge
from tarry._jobs import payload, policy
from tarry._jobs.definition import Definition
from tarry._jobs.engine import Engine
from tarry._jobs.features import files, limits
from tarry._jobs.job import Job
from tarry._jobs.notes import Notes
from tarry._jobs.policy import owner_name as owner_name
from tarry._stores.contract import NewJob

R = TypeVar("R", covariant=True)

MAX_UPSTREAM = 1000


class JobOptions(TypedDict, total=False):
    queue: str | None
    priority: int | None
    delay: Duration | None
    at: datetime | None
    expires: Duration | datetime | None
    owner: str | int | None
    after: Job[object] | str | Iterable[Job[object] | str] | None
    connection: object


class Placement(msgspec.Struct):
    """Where and when a job stands in line."""

    queue: str = "default"
    priority: int = 0
    delay: float = 0.0
    at: float | None = None
    expires_in: float | None = None
    expires_at: float | None = None
    owner: str | None = None
    after: tuple[str, ...] = ()
    connection: object = None
    handles: tuple[Job[object], ...] = ()  # those of `after` that were given as jobs

    @classmethod
    def of(cls, task: Definition | None) -> "Placement":
        if task is None:
            return cls()
        return cls(task.policy.queue, task.policy.priority, expires_in=task.policy.expires)

    def using(self, options: JobOptions) -> "Placement":
        if unknown := options.keys() - JobOptions.__optional_keys__:
            raise InvalidArgument(
                f"a job has no option {min(unknown)!r}; "
                f"there are {', '.join(JobOptions.__annotations__)}"
            )
        new = msgspec.structs.replace(self)
        delay, at, expires = options.get("delay"), options.get("at"), options.get("expires")
        if delay is not None and at is not None:
            raise InvalidArgument("give a job either delay or at, not both")
        if delay is not None:
            new.delay, new.at = checks.seconds(delay, "delay"), None
        if at is not None:
            new.delay, new.at = 0.0, checks.instant(at, "at")
        if isinstance(expires, datetime):
            new.expires_in, new.expires_at = None, checks.instant(expires, "expires")
        elif expires is not None:
            new.expires_in, new.expires_at = checks.seconds(expires, "expires"), None
        if (queue := options.get("queue")) is not None:
            new.queue = checks.name(queue, "queue")
        if (priority := options.get("priority")) is not None:
            new.priority = policy.priority(priority)
        if (owner := options.get("owner")) is not None:
            new.owner = owner_name(owner)
        if (after := options.get("after")) is not None:
            new.after, new.handles = _upstream(after)
        if (connection := options.get("connection")) is not None:
            new.connection = connection
        return new


def _upstream(
    after: Job[object] | str | Iterable[Job[object] | str],
) -> tuple[tuple[str, ...], tuple[Job[object], ...]]:
    ids, handles = [], []
    for job in after if isinstance(after, Iterable) and not isinstance(after, str) else [after]:
        if not isinstance(job, Job | str):
            raise InvalidArgument(f"after takes enqueued jobs or their ids, got {job!r}")
        ids.append(job.id if isinstance(job, Job) else checks.name(job, "after").lower())
        handles += [job] if isinstance(job, Job) else []
        if len(ids) > MAX_UPSTREAM:
            raise TooLarge(f"after takes at most {MAX_UPSTREAM} jobs; for more, use a batch")
    return tuple(ids), tuple(handles)


class Call(Generic[R]):
    """A task with its arguments, from `prepare()`. Each time it is enqueued it makes a new job."""

    __slots__ = ("_engine", "_name", "_notes", "_payload", "_place", "_plain", "_task")

    def __init__(
        self, engine: Engine, name: str, task: Definition | None, args: bytes, place: Placement
    ) -> None:
        self._engine, self._name, self._task, self._place = engine, name, task, place
        self._payload = payload.pack(engine.core, name, place.queue, args)
        self._notes, self._plain = b"", True
        expires = place.expires_in is not None or place.expires_at is not None
        if expires or place.after or (task and task.noted) or files.MARKER in args:
            notes = Notes(place.expires_at, place.expires_in, after=list(place.after))
            notes.files = files.mentioned(args)
            if task:
                self._describe(task, args, notes)
            self._notes, self._plain = notes.dump(), not notes.linked

    def _describe(self, task: Definition, args: bytes, notes: Notes) -> None:
        def key(kind: str, parameters: list[str] | None) -> str:
            parts = (task.signature.key(args, parameters), self._engine.core.carried.key())
            return f"{kind}/{task.name}/{hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()}"

        notes.keep, notes.hidden = task.keep, task.policy.hidden
        notes.limits = list(limits.lines(task, args))
        if task.policy.unique:
            notes.unique = key("unique", task.policy.unique_by)
        if debounce := task.policy.debounce:
            notes.debounce = key("debounce", [debounce.per] if debounce.per else [])

    def _job(self, job_id: str) -> NewJob:
        place = self._place
        return NewJob(
            job_id, self._name, place.queue, place.priority, self._payload,
            place.owner, self._notes, place.delay, place.at,
        )  # fmt: skip

    def __repr__(self) -> str:
        return f"<Call of {self._name}>"

"""The options of a task and of a job, as type checkers see them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, Literal, TypedDict

import msgspec

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument, TooLarge
from tarry._guards.breaker import Breaker
from tarry._guards.rules import Backoff, Errors
from tarry._jobs.api.job import Job
from tarry._jobs.api.run import Run
from tarry._jobs.features import tags
from tarry._jobs.features.fair import Fair
from tarry._jobs.features.limit_rules import Limit, Rate
from tarry._jobs.features.ordered import Order
from tarry._jobs.features.unique import Debounce, Unique
from tarry._jobs.model import policy
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.policy import owner_name
from tarry._jobs.state.status import JobStatus

MAX_UPSTREAM = 1000

Middleware = Callable[[Run], Iterator[Any]]


class TaskOptions(TypedDict, total=False):
    """The options of `App.task`, which describes each of them."""

    name: str
    aliases: Sequence[str]
    queue: str
    priority: int
    attempts: int
    backoff: Backoff
    retry_on: Errors | Callable[[BaseException], bool]
    timeout: Duration | None
    soft_timeout: Duration | None
    on_crash: Literal["retry", "fail"]
    ignore_result: bool
    logs: bool
    expires: Duration | None
    isolate: bool
    keep: Duration
    on_failure: Callable[[JobStatus], Any] | None
    on_cancel: Callable[[JobStatus], Any] | None
    unique: bool | Sequence[str] | Unique
    debounce: Duration | Debounce | None
    concurrency: int | Limit | None
    rate: Rate | None
    fair: str | Fair | None
    ordered: str | Order | None
    breaker: Breaker | None
    missing: Literal["fail", "skip"]
    middleware: Sequence[Middleware]
    hide_args: bool | Sequence[str]
    via: Literal["store", "broker"]


class JobOptions(TypedDict, total=False):
    """The options of `Task.using`, which describes each of them."""

    queue: str | None
    priority: int | None
    delay: Duration | None
    at: datetime | None
    expires: Duration | datetime | None
    owner: str | int | None
    after: Job[object] | str | Iterable[Job[object] | str] | None
    connection: object
    key: str | None
    tags: Iterable[str] | None
    timeout: Duration | None
    attempts: int | None


def with_options(settings: CallSettings, options: JobOptions) -> CallSettings:
    """Check the options, and return a copy of `settings` with them."""
    if unknown := options.keys() - JobOptions.__optional_keys__:
        raise InvalidArgument(
            f"a job has no option {min(unknown)!r}; "
            f"there are {', '.join(JobOptions.__annotations__)}"
        )
    new = msgspec.structs.replace(settings)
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
    if (key := options.get("key")) is not None:
        new.key = checks.name(key, "key")
    if (given := options.get("tags")) is not None:
        new.tags = tags.checked(given)
    if (timeout := options.get("timeout")) is not None:
        new.timeout = checks.seconds(timeout, "timeout", zero=False)
    if (attempts := options.get("attempts")) is not None:
        new.attempts = checks.whole(attempts, "attempts", 1)
    new.timed |= delay is not None or at is not None
    new.customized = bool(new.after or new.key or new.timeout or new.attempts)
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

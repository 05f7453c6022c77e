"""A task's options, checked once, and the decisions that follow from them."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument
from tarry._guards.breaker import Breaker
from tarry._guards.rules import Backoff, Errors, matcher, waits

if TYPE_CHECKING:
    from tarry._jobs.run import Run
    from tarry._jobs.status import JobStatus

log = logging.getLogger("tarry")

ALL_ARGUMENTS = "*"
KEEP = 24 * 3600.0
KEEP_FAILED = 30 * 24 * 3600.0

Middleware = Callable[["Run"], Iterator[Any]]


@dataclass(frozen=True)
class Limit:
    """At most `count` jobs of a task run at once, for each value of the parameter `per`."""

    count: int
    _: KW_ONLY
    per: str | None = None

    def __post_init__(self) -> None:
        checks.whole(self.count, "Limit's count", 1)


@dataclass(frozen=True)
class Rate:
    """At most `count` jobs of a task start in any `period`, for each value of `per`."""

    count: int
    period: Duration
    _: KW_ONLY
    per: str | None = None

    def __post_init__(self) -> None:
        checks.whole(self.count, "Rate's count", 1)
        checks.seconds(self.period, "Rate's period", zero=False)


@dataclass(frozen=True)
class Debounce:
    """Only the last call of a burst runs, `wait` after it was made, for each value of `per`."""

    wait: Duration
    _: KW_ONLY
    per: str | None = None

    def __post_init__(self) -> None:
        checks.seconds(self.wait, "debounce", zero=False)


class TaskOptions(TypedDict, total=False):
    name: str
    aliases: Sequence[str]
    queue: str
    priority: int
    attempts: int
    backoff: Backoff
    retry_on: Errors | Callable[[BaseException], bool]
    timeout: Duration | None
    expires: Duration | None
    isolate: bool
    keep: Duration
    on_failure: "Callable[[JobStatus], Any] | None"
    unique: bool | Sequence[str]
    debounce: Duration | Debounce | None
    concurrency: int | Limit | None
    rate: Rate | None
    breaker: Breaker | None
    missing: Literal["fail", "skip"]
    middleware: Sequence[Middleware]
    hide_args: bool | Sequence[str]
    via: Literal["store", "broker"]


class Policy:
    def __init__(self, options: TaskOptions) -> None:
        known = TaskOptions.__optional_keys__
        for option in options.keys() - known:
            guess = "".join(f". Did you mean {g!r}?" for g in get_close_matches(option, known, 1))
            raise InvalidArgument(f"a task has no option {option!r}{guess}")
        self.aliases = [checks.name(a, "an alias") for a in _listed(options.get("aliases", ()))]
        self.queue = checks.name(options.get("queue", "default"), "queue")
        self.priority = priority(options.get("priority", 0))
        self.attempts = checks.whole(options.get("attempts", 15), "attempts", 1)
        self._backoff = waits(options.get("backoff", _doubling))
        self.retries = matcher(options.get("retry_on", BaseException), "retry_on")
        self.timeout = _optional(options.get("timeout"), "timeout")
        self.expires = _optional(options.get("expires"), "expires")
        self.isolate = bool(options.get("isolate"))
        self.keep = checks.seconds(options.get("keep", KEEP), "keep")
        self.on_failure = options.get("on_failure")
        self.breaker = options.get("breaker")
        self.middleware = list(options.get("middleware", ()))
        self.missing = options.get("missing", "fail")
        self.via = options.get("via", "store")
        hide = options.get("hide_args", False)
        self.hidden = [ALL_ARGUMENTS] * hide if isinstance(hide, bool) else _listed(hide)

        unique = options.get("unique", False)
        self.unique = unique is not False
        self.unique_by = None if isinstance(unique, bool) else _listed(unique)
        debounce, limit = options.get("debounce"), options.get("concurrency")
        self.debounce = debounce if isinstance(debounce, Debounce | None) else Debounce(debounce)
        self.concurrency = limit if isinstance(limit, Limit | None) else Limit(limit)
        self.rate = options.get("rate")

        if not isinstance(self.rate, Rate | None):
            raise InvalidArgument(f"rate must be a tarry.Rate, got {self.rate!r}")
        if not isinstance(self.breaker, Breaker | None):
            raise InvalidArgument(f"breaker must come from app.breaker(), got {self.breaker!r}")
        if self.missing not in ("fail", "skip"):
            raise InvalidArgument(f"missing must be 'fail' or 'skip', got {self.missing!r}")
        if self.via not in ("store", "broker"):
            raise InvalidArgument(f"via must be 'store' or 'broker', got {self.via!r}")
        if self.on_failure is not None and not callable(self.on_failure):
            raise InvalidArgument(f"on_failure must be a function, got {self.on_failure!r}")
        if self.unique and self.debounce:
            raise InvalidArgument(
                "unique and debounce exclude each other. "
                "To debounce by a parameter, use debounce=tarry.Debounce(wait, per=name)"
            )

    def parameters(self) -> list[str]:
        """The task's parameters that these options name."""
        keyed = (self.debounce, self.concurrency, self.rate)
        pers = [k.per for k in keyed if k and k.per is not None]
        return [*(self.unique_by or ()), *pers, *(n for n in self.hidden if n != ALL_ARGUMENTS)]

    def retry_in(self, attempt: int, asked: float | None = None) -> float | None:
        """The wait after this attempt has failed, or None if it was the last."""
        if attempt >= self.attempts:
            return None
        if asked is not None:
            return asked
        try:
            return checks.seconds(self._backoff(attempt), "backoff's result")
        except Exception:
            log.exception("A backoff function failed, so using the default")
            return _doubling(attempt)


def priority(value: int) -> int:
    return checks.whole(value, "priority", -100, 100)


def owner_name(owner: str | int) -> str:
    return checks.name(str(owner) if type(owner) is int else owner, "owner")  # type: ignore[arg-type]


def _optional(value: Duration | None, what: str) -> float | None:
    return None if value is None else checks.seconds(value, what, zero=False)


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _doubling(attempt: int) -> float:
    return min(2.0 ** min(attempt, 12), 3600) * random.uniform(0.75, 1)

"""How a task declares its limits, and the names under which they are counted."""

import hashlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.key_paths import Key, KeyPath

RATE = "rate/"
PREFIXES = ("concurrency/", RATE)
OVERRIDES = "limit/"  # the counts that were set at run time, by the limit's name
_SHARED = "shared:"  # before a shared limit's name, in the place of a task's name


def _digest(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()[:32]


NO_KEY = _digest(b"")


@dataclass(frozen=True)
class Limit:
    """The long form of a task's `concurrency=` option. It holds across all workers.

    Args:
        count: How many jobs may run at once.
        per: A parameter, an attribute of one, a carried variable, or "owner". Each of its values
            then has a limit of its own.
        name: Tasks that use one name share one limit. Without it, each task has its own.

    Raises:
        InvalidArgument: `count` is not a whole number of at least 1.

    Example:
        @app.task(concurrency=tarry.Limit(2, per="tenant"))
        def sync(tenant: str) -> None: ...
    """

    count: int
    _: KW_ONLY
    per: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        checks.whole(self.count, "Limit's count", 1)
        _check_name(self.name)


@dataclass(frozen=True)
class Rate:
    """A limit on how often jobs start, across all workers. Retries count too.

    Args:
        count: How many jobs may start in any `period`.
        period: Seconds or a `timedelta`.
        per: A parameter, an attribute of one, a carried variable, or "owner". Each of its values
            then has a rate of its own.
        name: Tasks that use one name share one rate. Without it, each task has its own.

    Raises:
        InvalidArgument: `count` is not a whole number of at least 1, or `period` is not above 0.

    Example:
        payments = tarry.Rate(100, 60, name="payments")

        @app.task(rate=payments)
        def charge(order: int) -> None: ...
    """

    count: int
    period: Duration
    _: KW_ONLY
    per: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        checks.whole(self.count, "Rate's count", 1)
        checks.seconds(self.period, "Rate's period", zero=False)
        _check_name(self.name)


def _check_name(name: str | None) -> None:
    if name is not None and checks.name(name, "a limit's name").endswith((":concurrency", ":rate")):
        raise InvalidArgument(f"a name like {name!r} is kept for a task's own limit")


class Rule(NamedTuple):
    size: int
    period: float | None  # None for a concurrency limit
    path: KeyPath | None
    shared_as: str | None = None

    @property
    def is_in_first_release(self) -> bool:
        path = self.path
        is_parameter = path is None or (path.source == "parameter" and not path.attributes)
        return is_parameter and self.shared_as is None


class TaskLimits(dict[str, Rule]):
    """A task's limits, by their kind: "concurrency" or "rate"."""


def prefix_of(task: Definition, kind: str, rule: Rule) -> str:
    """The start of the keys of a limit's records."""
    return f"{kind}/{task.name if rule.shared_as is None else _SHARED + rule.shared_as}/"


def limiter_key(
    task: Definition, kind: str, rule: Rule, args: bytes, key_of: Callable[[KeyPath], Key]
) -> str:
    if rule.path is None:
        digest = NO_KEY
    elif rule.is_in_first_release:
        digest = _digest(task.signature.key(args, [rule.path.name]))
    else:
        digest = key_of(rule.path).digest
    return prefix_of(task, kind, rule) + digest


def name_of(key: str) -> str:
    """A limit's name, from the key of one of its records or from their prefix."""
    kind, _, rest = key.partition("/")
    owner = rest.rpartition("/")[0]
    return owner.removeprefix(_SHARED) if owner.startswith(_SHARED) else f"{owner}:{kind}"


def prefixes_of(name: str) -> list[str]:
    task, _, kind = name.rpartition(":")
    own = f"{kind}/" in PREFIXES and task
    return [f"{kind}/{task}/"] if own else [f"{prefix}{_SHARED}{name}/" for prefix in PREFIXES]


def declared(tasks: dict[str, Definition]) -> dict[str, tuple[Rule, list[Definition]]]:
    """The limits in the code, by name, each with its tasks."""
    found: dict[str, tuple[Rule, list[Definition]]] = {}
    for task in dict.fromkeys(tasks.values()):
        for kind, rule in (task.settings(TaskLimits) or {}).items():
            found.setdefault(name_of(prefix_of(task, kind, rule)), (rule, []))[1].append(task)
    return found

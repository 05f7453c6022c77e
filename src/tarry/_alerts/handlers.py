"""`on_alert` handlers. Each is a task, so a delivery is retried and survives restarts."""

from collections.abc import Callable, Iterable
from typing import Any, TypedDict, get_args

import msgspec

from tarry._alerts.alert import Alert
from tarry._core import callables
from tarry._core.alerting import AlertKind
from tarry._core.checks import Duration
from tarry._errors import ConfigError, InvalidArgument
from tarry._guards.rules import Backoff
from tarry._jobs.api.options import TaskOptions
from tarry._jobs.state.engine import Engine

_SUFFIX = ":on_alert"


class HandlerOptions(TypedDict, total=False):
    """The options of `app.on_alert`.

    Attributes:
        kinds: Receive only alerts of these kinds. The default is all kinds.
        name: The handler's name. A `functools.partial` or a second lambda needs one.
        queue: The queue of its jobs. The default is "alerts", or a queue that the worker serves.
        attempts: How often to try each call, as for a task.
        backoff: The wait between attempts, as for a task.
        timeout: The longest time for one attempt, as for a task.
    """

    kinds: AlertKind | Iterable[AlertKind]
    name: str
    queue: str
    attempts: int
    backoff: Backoff
    timeout: Duration | None


class AlertHandler(msgspec.Struct, frozen=True):
    task: str
    queue: str | None
    kinds: tuple[str, ...] | None  # None for all

    def wants(self, alert: Alert) -> bool:
        # No handler gets a handler's failure. Otherwise a broken handler would cause a loop.
        return not is_handler(alert.subject) and (self.kinds is None or alert.kind in self.kinds)


def is_handler(task: str) -> bool:
    return task.endswith(_SUFFIX)


def register(
    engine: Engine, callback: Callable[[Alert], Any], options: HandlerOptions
) -> AlertHandler:
    if unknown := options.keys() - HandlerOptions.__optional_keys__:
        known = ", ".join(HandlerOptions.__annotations__)
        raise InvalidArgument(f"on_alert has no option {min(unknown)!r}; there are {known}")
    try:
        callables.signature(callback).bind(None)
    except TypeError:
        raise ConfigError(f"on_alert takes a function of one alert, got {callback!r}") from None
    if "name" not in options and not hasattr(callback, "__qualname__"):
        raise ConfigError(f"{callback!r} has no name of its own: give on_alert a name=")
    kinds = _kinds(options["kinds"]) if "kinds" in options else None
    name = (options.get("name") or callables.default_name(callback)) + _SUFFIX
    declaration = callables.Declaration(callback)
    if existing := engine.tasks.get(name):
        earlier = existing.settings(callables.Declaration)
        if not (earlier and declaration.repeats(earlier)):
            raise ConfigError(f"two alert handlers are named {name!r}: give one another name=")

    def on_alert(alert: Alert) -> None:
        callables.finish(callback(alert))  # a lambda can return a coroutine

    async def aon_alert(alert: Alert) -> None:
        await callback(alert)

    is_async = callables.is_async(callback)
    rest: Any = {option: value for option, value in options.items() if option != "kinds"}
    task_options: TaskOptions = rest | {"name": name}
    engine.tasks.pop(name, None)
    task = engine.tasks.define(aon_alert if is_async else on_alert, task_options, internal=True)
    task.add_settings(declaration)
    return AlertHandler(name, options.get("queue"), kinds)


def _kinds(given: str | Iterable[str]) -> tuple[str, ...]:
    kinds, known = (given,) if isinstance(given, str) else tuple(given), get_args(AlertKind)
    if not kinds or any(kind not in known for kind in kinds):
        raise InvalidArgument(f"kinds must be some of {', '.join(known)}, got {given!r}")
    return kinds

"""The app's methods for schedules and alerts."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack, cast, overload

from tarry._alerts import handlers
from tarry._alerts.alert import Alert
from tarry._alerts.feature import Alerts
from tarry._alerts.handlers import HandlerOptions
from tarry._app.base import AppBase
from tarry._app.tasks import TaskMethods
from tarry._core import checks
from tarry._core.checks import Duration
from tarry._cron.declarations import Declaration, Declarations, ScheduleOptions, Target, TickOptions
from tarry._cron.expression import Cron
from tarry._cron.feature import Ticks
from tarry._cron.schedules import Schedules
from tarry._cron.timing import Timing
from tarry._errors import ConfigError, InvalidArgument
from tarry._jobs.policy import TaskOptions
from tarry._jobs.task import Task, TaskDecorator

H = TypeVar("H", bound=Callable[[Alert], Any])


class CronOptions(TickOptions, TaskOptions, total=False):
    pass


class CronMethods(AppBase):
    schedules: Schedules

    def _set_up_cron(self) -> None:
        self._declared, self._alerts = Declarations(), Alerts(self._engine)
        self.schedules = Schedules(self._engine, self._declared)
        self._engine.features += [Ticks(self._engine, self._declared), self._alerts]

    def cron(self, expression: str | Cron, /, **options: Unpack[CronOptions]) -> TaskDecorator:
        """Register a function as a task, with a schedule of the same name.

        On a function that is a task already, it adds a schedule, which `name` names.
        """
        rest: dict[str, Any] = dict(options)
        ticks: Any = {key: rest.pop(key) for key in TickOptions.__optional_keys__ & rest.keys()}
        ticks["cron"] = expression
        Timing.of(expression, None, options.get("tz"))  # so a bare @app.cron fails here

        def decorate(target: Any) -> Task[..., Any]:
            is_new = not isinstance(target, Task)
            if not is_new and (extra := rest.keys() - {"name"}):
                raise ConfigError(f"{target.name} is a task already: give {min(extra)}= to that")
            task: Task[..., Any] = (
                cast(TaskMethods, self).task(target, **rest) if is_new else target
            )
            name = rest.get("name") or task.name
            self._declared.add(Declaration(self._engine, name, task, ticks), reloaded=is_new)
            return task

        return cast(TaskDecorator, decorate)

    def schedule(self, name: str, call: Target, **options: Unpack[ScheduleOptions]) -> None:
        """Declare a schedule, by `cron` or `every`. It fires while a live worker declares it."""
        self._declared.add(Declaration(self._engine, name, call, options))

    @overload
    def on_alert(self, handler: H, /, **options: Unpack[HandlerOptions]) -> H: ...
    @overload
    def on_alert(self, /, **options: Unpack[HandlerOptions]) -> Callable[[H], H]: ...
    def on_alert(
        self, handler: Callable[[Alert], Any] | None = None, /, **options: Unpack[HandlerOptions]
    ) -> Any:
        """Have a function, sync or async, called with each alert, once in the whole cluster."""
        if handler is None:
            return lambda handler: self.on_alert(handler, **options)
        self._alerts.handlers.append(handlers.register(self._engine, handler, options))
        return handler

    def stalled_after(self, duration: Duration, /, *, queue: str | None = None) -> None:
        """Set how long a queue, or without `queue` any other, may stand still. It is 5 minutes."""
        seconds = checks.seconds(duration, "stalled_after")
        if seconds < 1:
            raise InvalidArgument(f"stalled_after must be at least 1 s, got {duration!r}")
        self._alerts.patience[None if queue is None else checks.name(queue, "queue")] = seconds

"""The app's methods for schedules and alerts."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack, cast, overload

from tarry._alerts import handlers
from tarry._alerts.alert import Alert
from tarry._alerts.feature import AlertFeature
from tarry._alerts.handlers import HandlerOptions
from tarry._app.base import AppBase
from tarry._app.tasks import TaskMethods
from tarry._core import checks
from tarry._core.checks import Duration
from tarry._cron.declarations import (
    Declarations,
    ScheduleDeclaration,
    ScheduleOptions,
    Target,
    TickOptions,
)
from tarry._cron.expression import Cron
from tarry._cron.feature import CronFeature
from tarry._cron.schedules import Schedules
from tarry._cron.timing import Timing
from tarry._errors import ConfigError, InvalidArgument
from tarry._jobs.api.options import TaskOptions
from tarry._jobs.api.task import Task, TaskDecorator

H = TypeVar("H", bound=Callable[[Alert], Any])


class CronOptions(TickOptions, TaskOptions, total=False):
    """The options of `app.cron`: all `TaskOptions`, and `tz`, `spread`, `catch_up` and `overlap`.

    See `ScheduleOptions` for the last four.
    """


class CronMethods(AppBase):
    schedules: Schedules

    def _set_up_cron(self) -> None:
        self._declared, self._alerts = Declarations(), AlertFeature(self._engine)
        self.schedules = Schedules(self._engine, self._declared)
        self._engine.features += [CronFeature(self._engine, self._declared), self._alerts]

    def cron(self, expression: str | Cron, /, **options: Unpack[CronOptions]) -> TaskDecorator:
        """Register a function as a task, and declare a schedule of the same name for it.

        Each tick becomes one job, however many workers run. If the function is already a task,
        this adds one more schedule, and `name` is the name of that schedule.

        Args:
            expression: A cron expression such as "30 3 * * *", or a `Cron`.
            **options: `tz`, `spread`, `catch_up`, `overlap`, and any task option.

        Raises:
            InvalidCron: The expression or its time zone is not valid.
            InvalidArgument: An option is wrong, or the function needs arguments.
            ConfigError: Another schedule or task has the same name.

        Example:
            @app.cron("30 3 * * *", tz="Asia/Bangkok")
            def nightly_report() -> None: ...
        """
        rest: dict[str, Any] = dict(options)
        ticks: Any = {key: rest.pop(key) for key in TickOptions.__optional_keys__ & rest.keys()}
        ticks["cron"] = expression
        Timing.of(expression, None, options.get("tz"))  # `@app.cron` without () fails here

        def decorate(target: Any) -> Task[..., Any]:
            is_new = not isinstance(target, Task)
            if not is_new and (extra := rest.keys() - {"name"}):
                raise ConfigError(f"{target.name} is a task already: give {min(extra)}= to that")
            task: Task[..., Any] = (
                cast(TaskMethods, self).task(target, **rest) if is_new else target
            )
            name = rest.get("name") or task.name
            self._declared.add(
                ScheduleDeclaration(self._engine, name, task, ticks), reloaded=is_new
            )
            return task

        return cast(TaskDecorator, decorate)

    def schedule(self, name: str, call: Target, **options: Unpack[ScheduleOptions]) -> None:
        """Declare a schedule in code. It fires while at least one live worker declares it.

        Args:
            name: The schedule's name.
            call: A call from `task.prepare(...)`, or a task that needs no arguments.
            **options: `cron` or `every`, and the other `ScheduleOptions`.

        Raises:
            InvalidCron: The expression or its time zone is not valid.
            InvalidArgument: An option is wrong, or the call cannot be repeated.
            ConfigError: A different schedule has the same name.

        Example:
            app.schedule("push/north", push.prepare("north"), every=3600)
        """
        self._declared.add(ScheduleDeclaration(self._engine, name, call, options))

    @overload
    def on_alert(self, handler: H, /, **options: Unpack[HandlerOptions]) -> H: ...
    @overload
    def on_alert(self, /, **options: Unpack[HandlerOptions]) -> Callable[[H], H]: ...
    def on_alert(
        self, handler: Callable[[Alert], Any] | None = None, /, **options: Unpack[HandlerOptions]
    ) -> Any:
        """Register a function, sync or async, that is called with each `Alert`.

        Each call is a job. So one worker makes it, and it is retried if the function raises.

        Args:
            handler: A function of one alert. Leave it out to use `@app.on_alert(...)`.
            **options: See `HandlerOptions`.

        Raises:
            ConfigError: The function does not take one argument, or its name is in use.
            InvalidArgument: An option is wrong.

        Example:
            @app.on_alert(kinds=["job_failed"])
            def page(alert: tarry.Alert) -> None:
                pager.send(str(alert))
        """
        if handler is None:
            return lambda handler: self.on_alert(handler, **options)
        self._alerts.handlers.append(handlers.register(self._engine, handler, options))
        return handler

    def stalled_after(self, duration: Duration, /, *, queue: str | None = None) -> None:
        """Set how long a queue may make no progress before the alert `queue_stalled`.

        Args:
            duration: Seconds or a `timedelta`. Without this call, the limit is 5 minutes.
            queue: The queue's name. Leave it out to set the limit of all other queues.

        Raises:
            InvalidArgument: The duration is under 1 s.
        """
        seconds = checks.seconds(duration, "stalled_after")
        if seconds < 1:
            raise InvalidArgument(f"stalled_after must be at least 1 s, got {duration!r}")
        self._alerts.stall_limits[None if queue is None else checks.name(queue, "queue")] = seconds

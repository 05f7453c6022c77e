"""`beat_schedule`, as tarry's schedules. Each tick is a job that sends the entry's task."""

import copy
import time
from typing import Any

from celery import beat, schedules

from tarry._cron.declarations import ScheduleOptions
from tarry._cron.expression import Cron, InvalidCron
from tarry._cron.timing import SHORTEST_INTERVAL
from tarry._errors import InvalidArgument
from tarry._jobs.api.run import Run

TICK_TASK = "celery.beat"

_OWN_SCHEDULERS = (None, beat.Scheduler, beat.PersistentScheduler)
_OWN_SCHEDULER_NAMES = ("Scheduler", "PersistentScheduler")


def has_own_scheduler(celery: Any) -> bool:
    """Whether the project names a scheduler such as django-celery-beat's."""
    given = celery.conf.beat_scheduler
    if isinstance(given, str):
        module, _, name = given.replace(":", ".").rpartition(".")
        return not (module == "celery.beat" and name in _OWN_SCHEDULER_NAMES)
    return given not in _OWN_SCHEDULERS


class EntrySender(beat.Scheduler):
    """Sends through `apply_entry`, which Sentry's monitors need, but does not swallow errors."""

    _error: Exception | None = None

    def apply_async(self, *args: Any, **options: Any) -> Any:
        try:
            return super().apply_async(*args, **options)
        except Exception as error:
            self._error = error
            raise

    def send(self, entry: Any) -> None:
        entry = copy.copy(entry)  # monitors write into its headers
        entry.options = entry.options | {"headers": dict(entry.options.get("headers") or {})}
        self._error = None
        self.apply_entry(entry)
        if self._error:
            raise self._error


def entries(celery: Any) -> dict[str, Any]:
    """By name. They include the clean-up of a result backend that needs one."""
    scheduler = beat.Scheduler(celery, lazy=True)
    scheduler.install_default_entries(celery.conf.beat_schedule)
    scheduler.update_from_dict(celery.conf.beat_schedule)
    return dict(scheduler.schedule)


def timing(schedule: Any) -> ScheduleOptions | None:
    """None for a schedule that decides for itself when it is due, such as `solar`."""
    if getattr(schedule, "nowfun", None):
        return None
    if type(schedule) is schedules.schedule:
        fits = not schedule.relative and schedule.seconds >= SHORTEST_INTERVAL
        return {"every": schedule.seconds} if fits else None
    if type(schedule) is not schedules.crontab:
        return None
    zone = getattr(schedule.tz, "key", None) or str(schedule.tz)
    days = _field(schedule.day_of_month, 1, 31)
    # Celery needs both the day and the weekday to match, and cron either. `is_due` checks that.
    weekdays = _field(schedule.day_of_week, 0, 6) if days == "*" else "*"
    minutes, hours = _field(schedule.minute, 0, 59, True), _field(schedule.hour, 0, 23, True)
    expression = f"{minutes} {hours} {days} {_field(schedule.month_of_year, 1, 12)} {weekdays}"
    try:
        return {"cron": Cron(expression, zone)}
    except (InvalidCron, InvalidArgument):  # a zone without a name
        return None


def _field(values: set[int], low: int, high: int, steps: bool = False) -> str:
    size = high - low + 1
    if len(values) == size:
        return "*"
    step = size // len(values)
    if steps and len(values) > 2 and values == set(range(low, high + 1, step)):
        return f"*/{step}"
    return ",".join(map(str, sorted(values)))


def is_due(celery: Any, entry: Any, run: Run) -> bool:
    """Whether a tick of tarry's is also one of Celery's. One that a user triggers always is."""
    tick, schedule = run.tick, entry.schedule
    if tick is None or not isinstance(schedule, schedules.crontab):
        return True
    if tick.second or tick.microsecond:
        return True
    deadline = celery.conf.beat_cron_starting_deadline
    if deadline is not None and time.time() - tick.timestamp() > deadline:
        return False
    return tick.astimezone(schedule.tz).isoweekday() % 7 in schedule.day_of_week


def queue_of(celery: Any, entry: Any) -> str:
    """A tick runs where its task does, so a worker that can run the task is all that it needs."""
    default: str = celery.conf.task_default_queue
    if (task := celery.tasks.get(entry.task)) is None:
        return default
    own = {"queue": queue} if (queue := getattr(task, "queue", None)) else {}
    options = celery.amqp.router.route(
        own | entry.options, entry.task, entry.args, entry.kwargs, task
    )
    return getattr(options.get("queue"), "name", None) or default

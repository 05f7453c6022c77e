"""Checking the schedules that users declare, and writing them to the store."""

import hashlib
import inspect
from collections.abc import Callable
from contextvars import Context
from functools import cached_property
from typing import Any, Literal, TypedDict, get_args
from zoneinfo import ZoneInfo

import msgspec

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._cron import records
from tarry._cron.expression import Cron
from tarry._cron.fired_ranges import next_unfired
from tarry._cron.records import CALLS, PREFIX, RENAMES, ScheduleRule, StoredCall, StoredSchedule
from tarry._cron.timing import Timing, offset
from tarry._errors import ConfigError, InvalidArgument
from tarry._jobs.api.call import Call
from tarry._jobs.api.task import Task
from tarry._jobs.features.file_refs import FileMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction

CatchUp = Literal["latest", "all", "none"]
Target = Call[Any] | Task[[], Any]


class TickOptions(TypedDict, total=False):
    """The options that `app.cron` and `app.schedule` share. See `ScheduleOptions`."""

    tz: str | ZoneInfo | None
    spread: Duration
    catch_up: CatchUp
    overlap: bool


class ScheduleOptions(TickOptions, total=False):
    """The options of a schedule. Give either `cron` or `every`.

    Attributes:
        cron: A cron expression, or a `Cron`.
        every: An interval of at least 0.1 s. Ticks fall on its multiples since 1970.
        tz: The time zone of `cron`. The default is "UTC".
        spread: Fire up to this long after each tick. The schedule's name fixes the delay.
        catch_up: Which missed ticks run after downtime: "latest" (the default), "all" or "none".
        overlap: Whether a run may start before the last one has ended. The default is False.
    """

    cron: str | Cron | None
    every: Duration | None


class ScheduleDeclaration:
    def __init__(self, engine: Engine, name: str, target: Target, options: ScheduleOptions) -> None:
        self.name = checks.name(name, "a schedule's name")
        if unknown := options.keys() - ScheduleOptions.__optional_keys__:
            known = ", ".join(sorted(ScheduleOptions.__optional_keys__))
            raise InvalidArgument(f"a schedule has no option {min(unknown)!r}; there are {known}")
        catch_up, overlap = options.get("catch_up", "latest"), options.get("overlap", False)
        if catch_up not in get_args(CatchUp):
            raise InvalidArgument(f"catch_up must be 'latest', 'all' or 'none', got {catch_up!r}")
        if not isinstance(overlap, bool):
            raise InvalidArgument(f"overlap must be True or False, got {overlap!r}")
        timing = Timing.of(options.get("cron"), options.get("every"), options.get("tz"))
        spread = checks.seconds(options.get("spread", 0), "spread")
        task, self._prepare = _check_target(engine, target)
        self.rule = ScheduleRule(
            task, target._settings.queue, timing, spread, offset(name, spread), catch_up, overlap
        )
        # A schedule that has its task's name is renamed with the task.
        is_task_name = name == task and task in engine.tasks
        self.aliases = tuple(engine.tasks[task].policy.aliases) if is_task_name else ()
        self._cipher = engine.core.cipher

    @cached_property
    def call(self) -> StoredCall:
        call = self._prepare()
        place = call._settings
        return StoredCall(
            call._payload,
            call._metadata,
            place.priority,
            place.owner,
            place.delay,
            call._min_format,
        )

    def fingerprint(self) -> bytes:
        # Encryption gives different bytes each time. Only the first five, the key's id, repeat.
        sealed = self.call.payload
        call = msgspec.structs.replace(self.call, payload=sealed[:5] + self._cipher.open(sealed))
        return msgspec.json.encode((self.name, self.rule, call))

    def apply(
        self, before: StoredSchedule | None, version: str | None, now: float
    ) -> StoredSchedule:
        """Return the schedule with this rule. It keeps its pause, history and unfired ticks."""
        rule = self.rule
        if before is None:
            return StoredSchedule(rule, rule.timing.next(now - rule.offset), code_version=version)
        tick = before.next_tick
        if (before.rule.timing, before.rule.offset) != (rule.timing, rule.offset):
            since = max(min(now - rule.offset, before.next_tick - 0.001), before.position)
            tick = next_unfired(before.fired_ranges, rule.timing, since)
        return msgspec.structs.replace(
            before, rule=rule, next_tick=tick, code_version=version, undeclared_at=None
        )

    def put(self, tx: JobTransaction, stored_name: str, version: str | None) -> StoredSchedule:
        stored = self.apply(records.load(tx, stored_name), version, tx.now)
        tx.save_record(PREFIX + stored_name, stored)
        tx.save_record(CALLS + stored_name, self.call)
        if stored_name != self.name:
            tx.put(RENAMES + self.name, stored_name.encode())
        return stored


def _check_target(engine: Engine, target: Target) -> tuple[str, Callable[[], Call[Any]]]:
    if not isinstance(target, Call | Task):
        raise InvalidArgument(f"a schedule takes a task or a call from prepare(), got {target!r}")
    if target._engine is not engine:
        raise InvalidArgument(f"{target!r} belongs to another app")
    place = target._settings
    single_use = {
        "at": place.at,
        "after": place.after or None,
        "key": place.key,
        "connection": place.connection,
        "a datetime for expires": place.expires_at,
    }
    for option, value in single_use.items():
        if value is not None:
            raise InvalidArgument(f"a schedule repeats its call, so the call can't have {option}")
    if isinstance(target, Task):
        function = target._definition.function
        try:
            inspect.signature(function).bind()
        except TypeError as error:
            raise InvalidArgument(
                f"{function.__name__}() is {error}. To schedule a call with arguments, "
                f"use app.schedule(name, {function.__name__}.prepare(...), ...)"
            ) from None
        # The call is made later, when the app is set up, and without any carried values. It is
        # not encoded. So a wrong annotation fails only this task's jobs, not the scheduler.
        name, task = target.name, target._definition
        return name, lambda: Context().run(lambda: Call(engine, name, task, b"{}", place))
    if JobMetadata.load(target._metadata).of(FileMetadata).ids:
        raise InvalidArgument(
            "a schedule's call can't hold a File, because a file is deleted with its last job"
        )
    return target._name, lambda: target


class Declarations:
    """The schedules in an app's code."""

    def __init__(self) -> None:
        self.by_name: dict[str, ScheduleDeclaration] = {}
        self._version: tuple[int, str] = (-1, "")
        self._revision = 0

    def add(self, new: ScheduleDeclaration, reloaded: bool = False) -> None:
        old = self.by_name.get(new.name)
        replaces = reloaded and old and old.rule.task == new.rule.task
        if old and not replaces and old.fingerprint() != new.fingerprint():
            raise ConfigError(f"two schedules are named {new.name!r}: give one another name")
        self.by_name[new.name] = new
        self._revision += 1

    @property
    def version(self) -> str:
        """A hash of the declarations. Processes with the same schedules have the same version."""
        if self._version[0] != (revision := self._revision):
            digest = hashlib.sha256()
            for _, declaration in sorted(self.by_name.copy().items()):
                digest.update(declaration.fingerprint())
            self._version = (revision, digest.hexdigest()[:24])
        return self._version[1]

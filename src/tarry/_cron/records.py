"""What the store keeps of a schedule: its rule and watermark, its call, and its history."""

from collections.abc import Iterable

import msgspec

from tarry._core.ids import new_id
from tarry._cron.timing import Timing
from tarry._jobs.change import Change, Entry
from tarry._jobs.lifecycle import worker_of
from tarry._stores.contract import State

PREFIX = "schedule/"
CALLS = "schedule-call/"  # apart, because it can be large and a tick doesn't change it
CHANGES = "schedule-changes"
CHANNEL = "schedules"

HISTORY = 200
_AT_ONCE = 100
_CHANGES_KEPT = 250
_REASON_LENGTH = 300


class Rule(msgspec.Struct, frozen=True):
    task: str
    queue: str
    timing: Timing
    spread: float
    offset: float
    catch_up: str
    overlap: bool


class StoredCall(msgspec.Struct, frozen=True, omit_defaults=True):
    payload: bytes
    notes: bytes = b""
    priority: int = 0
    owner: str | None = None
    delay: float = 0.0


class Line(msgspec.Struct, omit_defaults=True):
    """A line of history: one job, or a stretch of ticks that got none."""

    tick: float
    outcome: str
    number: int = 0
    reason: str | None = None
    until: float | None = None
    count: int = 1
    job: str | None = None
    triggered: bool = False
    attempt: int = 0
    worker: str | None = None
    enqueued: float | None = None
    started: float | None = None
    finished: float | None = None

    def follow(self, job: Entry) -> None:
        """Copy what the job says now, since the line outlives it."""
        row, notes = job.row, job.notes
        self.outcome, self.attempt = row.state.value, row.attempt
        self.started, self.finished = row.started_at, row.finished_at
        self.worker = worker_of(row.token) if row.token else None
        failed = notes.errors and row.state is not State.SUCCEEDED
        reason = notes.reason or (str(notes.errors[-1]) if failed else None)
        self.reason = reason and reason[:_REASON_LENGTH]


class Stored(msgspec.Struct, omit_defaults=True):
    rule: Rule
    tick: float  # the watermark: the first tick that has not been dealt with
    passed: float = 0.0  # the last one that has
    release: str | None = None  # of the code that declares it; None if added at run time
    paused: float | None = None  # since
    undeclared: float | None = None  # since
    behind: bool = False  # is running missed ticks one at a time
    reported: float | None = None  # the tick that has been reported as overdue or held up
    lines: int = 0  # how many were ever written
    unfinished: dict[str, Line] = {}  # by job id
    last_run: Line | None = None
    last_gap: Line | None = None

    @property
    def due(self) -> float:
        return self.tick + self.rule.offset

    @property
    def active(self) -> bool:
        return self.paused is None and self.undeclared is None

    def latest_due(self, now: float) -> float:
        """The last tick that is due, given that `tick` is. Rounding must not undo that."""
        return max(self.tick, self.rule.timing.latest(now - self.rule.offset))

    def is_overdue(self, now: float, grace: float) -> bool:
        in_turn = self.behind and self.unfinished
        return self.paused is None and not in_turn and now - self.due >= grace


class Changes(msgspec.Struct):
    """The latest changes other than ticks, so that workers need not read every schedule again."""

    entries: list[tuple[str, str]] = []  # an id and a name


decode = msgspec.json.Decoder(Stored).decode


def history_prefix(name: str) -> str:
    return f"schedule-history/{name}\x1f"  # no name holds a control character


def _line_key(name: str, number: int) -> str:
    return f"{history_prefix(name)}{number % HISTORY:03d}"


def append(change: Change, name: str, stored: Stored, line: Line) -> None:
    stored.lines = line.number = stored.lines + 1
    rewrite(change, name, stored, line)


def rewrite(change: Change, name: str, stored: Stored, line: Line) -> None:
    if line.number > stored.lines - HISTORY:  # or a later line has its place
        change.tx.put(_line_key(name, line.number), msgspec.json.encode(line))
    change.store(PREFIX + name, stored)


def erase(change: Change, name: str, stored: Stored) -> None:
    for number in range(1, min(stored.lines, HISTORY) + 1):
        change.tx.delete(_line_key(name, number))
    change.tx.delete(CALLS + name)
    change.store(PREFIX + name, None)


def announce(change: Change, names: Iterable[str]) -> None:
    if entries := [(new_id(), name) for name in names]:
        changes = change.load(CHANGES, Changes) or Changes()
        change.store(CHANGES, Changes((changes.entries + entries)[-_CHANGES_KEPT:]))


def batches(names: Iterable[str]) -> list[list[str]]:
    listed = list(names)
    return [listed[start : start + _AT_ONCE] for start in range(0, len(listed), _AT_ONCE)]

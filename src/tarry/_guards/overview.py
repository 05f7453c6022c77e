"""Locks and breakers as an operator sees them, from the store alone."""

from dataclasses import dataclass
from datetime import datetime

from tarry._core import checks
from tarry._core.core import Core
from tarry._core.paging import records
from tarry._guards import breaker_record, local_breakers, lock_record
from tarry._guards.breaker_record import BreakerRecord, BreakerState


@dataclass(frozen=True)
class LockStatus:
    name: str
    token: int
    host: str
    pid: int
    acquired_at: datetime
    expires_at: datetime  # unless it is renewed


@dataclass(frozen=True)
class BreakerStatus:
    name: str
    state: BreakerState
    failures: int  # within the window, or those that opened it
    last_error: str  # the user's text: escape it
    opened_at: datetime | None
    retry_at: datetime | None  # when a probe is, or was, first allowed
    probing: bool


def locks(core: Core) -> list[LockStatus]:
    """The locks that are held, by name."""
    now = core.store.now()
    return [
        LockStatus(
            record.key.removeprefix(lock_record.PREFIX),
            holder.token,
            holder.host,
            holder.pid,
            checks.moment(holder.since),
            checks.moment(holder.until),
        )
        for record in records(core.store, lock_record.PREFIX)
        if (holder := lock_record.decode(record.value, now).holder)
    ]


def breakers(core: Core) -> list[BreakerStatus]:
    """The breakers that have seen a failure within about a day, by name."""
    now = core.store.now()
    return [
        _status(r.key.removeprefix(breaker_record.PREFIX), breaker_record.decode(r.value), now)
        for r in records(core.store, breaker_record.PREFIX)
    ]


def reset_breaker(core: Core, name: str) -> bool:
    """Close a breaker everywhere and forget its failures. False if the store doesn't know it."""
    unknown = BreakerRecord()
    old, _, _ = local_breakers.apply(
        core.store,
        checks.name(name, "a breaker's name"),
        lambda record, now: record if record == unknown else record.closed(now),
    )
    return old != unknown


def _status(name: str, record: BreakerRecord, now: float) -> BreakerStatus:
    record = record.corrected(now)
    if record.opened_at is None:
        failures = sum(end > now for end in record.failures)
        return BreakerStatus(name, "closed", failures, record.last_error, None, None, False)
    return BreakerStatus(
        name,
        record.state(now),
        len(record.failures),
        record.last_error,
        checks.moment(record.opened_at),
        checks.moment(record.retry_at),
        record.probe_until > now,
    )

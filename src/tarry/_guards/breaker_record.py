"""A breaker as the store keeps it. Each transition is a pure function of a record and the time."""

import traceback
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from tarry._core.alerting import post_alert
from tarry._core.checks import printable
from tarry._core.clock_steps import stepped_back_by
from tarry._core.unknown_fields import encode_over
from tarry._stores.contract import Transaction

PREFIX = "breaker/"
CHANNEL = "breakers"
KEPT_FOR = 86400.0  # after its last use, so that unused breakers leave no records

BreakerState = Literal["closed", "open", "half_open"]


class BreakerSettings(NamedTuple):
    failures: int
    window: float
    reset: float
    successes: int
    probe_timeout: float


class BreakerRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    # When it last opened or closed. The results of calls admitted before then are ignored.
    changed: float = 0.0
    failures: tuple[float, ...] = ()  # when each leaves the window
    last_error: str = ""
    opened_at: float | None = None  # None while closed
    retry_at: float = 0.0
    successes: int = 0
    probe: str | None = None
    probe_until: float = 0.0
    probe_job: str | None = None
    written_at: float = 0.0  # 0 if an older release wrote the record

    def clock_step(self, now: float) -> float:
        """How far the store's clock has stepped back since the last write, or 0."""
        return stepped_back_by(self.written_at or self.changed, now)

    def corrected(self, now: float) -> "BreakerRecord":
        """The record with its times moved back, if the store's clock has stepped back."""
        if not (step := self.clock_step(now)):
            return self
        return replace(
            self,
            changed=min(self.changed, now),
            failures=tuple(end - step for end in self.failures),
            opened_at=self.opened_at and self.opened_at - step,
            retry_at=self.retry_at and self.retry_at - step,
            probe_until=self.probe_until and self.probe_until - step,
            written_at=now,
        )

    def state(self, now: float) -> BreakerState:
        if self.opened_at is None:
            return "closed"
        return "open" if now < self.retry_at else "half_open"

    def blocked_for(self, now: float) -> float:
        """The time until a call is certain to be admitted, or 0 if one would be now."""
        return max(self.retry_at - now, self.probe_until - now, 0.0)

    def with_probe(
        self, now: float, settings: BreakerSettings, probe: str, job: str | None = None
    ) -> "BreakerRecord":
        if self.opened_at is None or self.blocked_for(now):
            return self
        return replace(self, probe=probe, probe_until=now + settings.probe_timeout, probe_job=job)

    def without_probe(self, probe: str) -> "BreakerRecord":
        if self.probe != probe:
            return self
        return replace(self, probe=None, probe_until=0.0, probe_job=None)

    def after_failure(
        self, now: float, settings: BreakerSettings, seen: float, error: str
    ) -> "BreakerRecord":
        """`seen` is when the call was admitted, or the `changed` that it was admitted under."""
        if self.changed > seen:
            return self
        failures = self.failures
        if self.opened_at is None:
            failures = (*(end for end in failures if end > now), now + settings.window)
            if len(failures) < settings.failures:
                return replace(self, failures=failures, last_error=error)
        opened_at = self.opened_at or now
        return BreakerRecord(
            self._next_changed(now), failures, error, opened_at, now + settings.reset
        )

    def after_success(
        self, now: float, settings: BreakerSettings, seen: float, probe: str
    ) -> "BreakerRecord":
        """A late probe counts too. Otherwise calls slower than `probe_timeout` could never close
        it.
        """
        if self.opened_at is None or (self.changed != seen and self.probe != probe):
            return self
        if self.successes + 1 >= settings.successes:
            return self.closed(now)
        return replace(self.without_probe(probe), successes=self.successes + 1)

    def closed(self, now: float) -> "BreakerRecord":
        return BreakerRecord(self._next_changed(now), last_error=self.last_error)

    def _next_changed(self, now: float) -> float:
        return max(now, self.changed + 1e-3)


def decode(data: bytes | None) -> BreakerRecord:
    return msgspec.json.decode(data, type=BreakerRecord) if data else BreakerRecord()


def load(tx: Transaction, name: str) -> BreakerRecord:
    """Read a record that `tx` asked for. Correct it in the store if the clock has stepped back."""
    stored = decode(tx.records.get(PREFIX + name))
    save(tx, name, stored, record := stored.corrected(tx.now))
    return record


def save(tx: Transaction, name: str, old: BreakerRecord, new: BreakerRecord) -> None:
    if new == old:
        return
    needed_until = max(tx.now, new.retry_at, new.probe_until, *new.failures)
    data = encode_over(tx.records.get(PREFIX + name), replace(new, written_at=tx.now))
    tx.put(PREFIX + name, data, needed_until + KEPT_FOR)
    if old.opened_at is None and new.opened_at is not None:
        post_alert(tx, "breaker_opened", name, opened_message(name, new))


def opened_message(name: str, record: BreakerRecord) -> str:
    count = len(record.failures)
    after = f"{count} failures, the last" if count > 1 else "a failure"
    return f"breaker {name!r} opened after {after}: {record.last_error}"


def describe(error: BaseException) -> str:
    return printable(traceback.format_exception_only(error)[0].strip()[:300])

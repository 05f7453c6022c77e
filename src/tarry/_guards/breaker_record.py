"""A breaker as the store keeps it, and its moves, each a pure function of a record and the time."""

import traceback
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from tarry._core.alerting import post_alert
from tarry._core.checks import printable
from tarry._stores.contract import Transaction

PREFIX = "breaker/"
CHANNEL = "breakers"
KEPT_FOR = 86400.0  # after it last mattered, so that a breaker for each host leaves nothing behind

BreakerState = Literal["closed", "open", "half_open"]


class Settings(NamedTuple):
    failures: int
    window: float
    reset: float
    successes: int
    probe_timeout: float


class BreakerRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    # When it last opened or closed. A call that was admitted before then has no more to say.
    changed: float = 0.0
    failures: tuple[float, ...] = ()  # when each leaves the window
    last_error: str = ""
    opened_at: float | None = None  # None while closed
    retry_at: float = 0.0
    successes: int = 0
    probe: str | None = None
    probe_until: float = 0.0

    def state(self, now: float) -> BreakerState:
        if self.opened_at is None:
            return "closed"
        return "open" if now < self.retry_at else "half_open"

    def shut_for(self, now: float) -> float:
        """The time until a call is certain to be admitted, or 0 if one would be now."""
        return max(self.retry_at - now, self.probe_until - now, 0.0)

    def with_probe(self, now: float, settings: Settings, probe: str) -> "BreakerRecord":
        if self.opened_at is None or self.shut_for(now):
            return self
        return replace(self, probe=probe, probe_until=now + settings.probe_timeout)

    def without_probe(self, probe: str) -> "BreakerRecord":
        return replace(self, probe=None, probe_until=0.0) if self.probe == probe else self

    def after_failure(
        self, now: float, settings: Settings, seen: float, error: str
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
        return BreakerRecord(self._next(now), failures, error, opened_at, now + settings.reset)

    def after_success(
        self, now: float, settings: Settings, seen: float, probe: str
    ) -> "BreakerRecord":
        """A late probe counts too, or calls that outlast `probe_timeout` could never close it."""
        if self.changed != seen or self.opened_at is None:
            return self
        if self.successes + 1 >= settings.successes:
            return self.closed(now)
        return replace(self.without_probe(probe), successes=self.successes + 1)

    def closed(self, now: float) -> "BreakerRecord":
        return BreakerRecord(self._next(now), last_error=self.last_error)

    def _next(self, now: float) -> float:
        return max(now, self.changed + 1e-3)


def decode(data: bytes | None) -> BreakerRecord:
    return msgspec.json.decode(data, type=BreakerRecord) if data else BreakerRecord()


def save(tx: Transaction, name: str, old: BreakerRecord, new: BreakerRecord) -> None:
    if new == old:
        return
    matters_until = max(tx.now, new.retry_at, new.probe_until, *new.failures)
    tx.put(PREFIX + name, msgspec.json.encode(new), matters_until + KEPT_FOR)
    if old.opened_at is None and new.opened_at is not None:
        post_alert(tx, "breaker_opened", name, opening(name, new))


def opening(name: str, record: BreakerRecord) -> str:
    count = len(record.failures)
    after = f"{count} failures, the last" if count > 1 else "a failure"
    return f"breaker {name!r} opened after {after}: {record.last_error}"


def describe(error: BaseException) -> str:
    return printable(traceback.format_exception_only(error)[0].strip()[:300])

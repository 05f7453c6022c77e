"""The stored state of one key of a concurrency or rate limit.

Blocked jobs wait in a wait queue that has the same name as the record. The limiter unblocks only
as many as could start, and reserves room for them until they are admitted. So workers never have
to claim and block a long backlog again and again.
"""

import msgspec

from tarry._jobs.state.timers import set_timer, timer_key
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import State

TIMER = "limit"
# A job with a reservation may be in a queue that nobody serves, so reservations expire.
RESERVATION = 5.0
_SHORTEST_TIMER = 0.02


class Limiter(msgspec.Struct, omit_defaults=True):
    size: int = 1
    period: float | None = None  # of a rate; None for a concurrency limit
    holders: list[str] = []  # the running jobs of a concurrency limit
    starts: list[tuple[float, int]] = []  # of a rate: when, and how many
    # Jobs whose `blocked_by` is this key: those that wait, and those that are `unblocked`.
    blocked: int = msgspec.field(name="parked", default=0)
    # An estimate of the blocked jobs that have been made ready, and not admitted yet.
    unblocked: int = msgspec.field(name="woken", default=0)
    # An estimate of the ready jobs for which room is kept, and since when there have been any.
    reserved: int = msgspec.field(name="invited", default=0)
    reserved_since: float = msgspec.field(name="active", default=0)
    timer: float = 0  # when its timer is due
    is_overridden: bool = False  # `size` was set at run time

    @property
    def waiting(self) -> int:
        return self.blocked - self.unblocked

    def configure(self, size: int, period: float | None, override: int | None) -> None:
        self.size, self.period, self.is_overridden = override or size, period, bool(override)
        if period is None:
            self.starts = []

    def available(self, now: float) -> int:
        """Return how many more jobs may start now, including those with a reservation."""
        if self.period is None:
            return self.size - len(self.holders)
        latest = now + self.period / 200  # a later start means that the clock has stepped back
        self.starts = [(min(at, latest), n) for at, n in self.starts if at + self.period > now]
        return self.size - sum(count for _, count in self.starts)

    def reserve(self, count: int, now: float) -> None:
        self.reserved_since = self.reserved_since if self.reserved else now
        self.reserved += count

    def acquire(self, job_id: str, now: float) -> None:
        if self.period is None:
            self.holders.append(job_id)
        elif self.starts and now <= self.starts[-1][0]:
            self.starts[-1] = (self.starts[-1][0], self.starts[-1][1] + 1)
        else:
            # Dated a little late, so that near starts share an entry and the record stays small.
            self.starts.append((now + self.period / 200, 1))

    def forget_start(self, claimed_at: float) -> None:
        """Forget one start. The earliest that can be this job's is the safe one to choose."""
        for place, (at, count) in enumerate(self.starts):
            if at >= claimed_at:
                self.starts[place : place + 1] = [(at, count - 1)] if count > 1 else []
                return

    def release(self, job: LoadedJob, key: str) -> None:
        """Stop counting the job, whether it is a holder, is blocked or has a reservation."""
        if job.row.id in self.holders:
            self.holders.remove(job.row.id)
            return
        blocked_here = job.metadata.blocked_by == key
        is_ready = job.row.state in (State.READY, State.RUNNING)
        if is_ready and (blocked_here or job.metadata.blocked_by is None):
            self.reserved = max(self.reserved - 1, 0)
            self.unblocked = max(self.unblocked - blocked_here, 0)
        self.blocked = max(self.blocked - blocked_here, 0)


def load(tx: JobTransaction, key: str) -> Limiter:
    limiter = tx.load_record(key, Limiter) or Limiter()
    limiter.reserved_since = min(limiter.reserved_since, tx.now)  # the clock may have stepped back
    return limiter


def save(tx: JobTransaction, key: str, limiter: Limiter) -> None:
    tx.save_record(key, limiter)
    tx.settle_later(key, lambda: _settle(tx, key, limiter))


def _settle(tx: JobTransaction, key: str, limiter: Limiter) -> None:
    """Unblock as many jobs as there is room for, set the next timer, and store the limiter."""
    now = tx.now
    if (count := min(limiter.waiting, limiter.available(now) - limiter.reserved)) > 0:
        tx.unblock(key, count)
        limiter.unblocked += count
        limiter.reserve(count, now)
    if limiter.blocked:
        times = [at + (limiter.period or 0) for at, _ in limiter.starts[:1]]
        if limiter.reserved or limiter.unblocked:
            times.append(limiter.reserved_since + RESERVATION)
        if times:
            at = max(min(times), now + _SHORTEST_TIMER)
            if not now < limiter.timer <= at:
                limiter.timer = at
                set_timer(tx, TIMER, key, at)
    if limiter.blocked or limiter.holders:
        tx.save_record(key, limiter)
    elif limiter.starts or limiter.reserved:
        tx.save_record(key, limiter, now + 2 * (limiter.period or 0) + RESERVATION)
    else:
        tx.save_record(key, None)


def expire_reservations(tx: JobTransaction, key: str, limiter: Limiter) -> bool:
    """Drop reservations that are too old. Return whether they kept other jobs waiting."""
    if tx.now < limiter.reserved_since + RESERVATION:
        return False
    held_up = limiter.reserved > 0 and limiter.waiting > 0
    limiter.reserved, limiter.reserved_since = 0, tx.now
    if limiter.waiting <= 0:  # the estimate is too high if an unblock missed a locked job
        tx.unblock(key, min(limiter.available(tx.now), limiter.blocked))
    return held_up


def has_lost_timer(tx: JobTransaction, key: str, limiter: Limiter) -> bool:
    """Whether its blocked jobs depend on a timer that is gone, or is much too far ahead."""
    if not limiter.blocked or (limiter.period is None and limiter.available(tx.now) <= 0):
        return False  # the next job to end unblocks another
    if limiter.timer > tx.now + 1.01 * (limiter.period or 0) + RESERVATION:
        return True  # the clock has stepped back
    return tx.record(timer_key(TIMER, key, limiter.timer)) is None

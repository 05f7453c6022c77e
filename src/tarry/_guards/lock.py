"""A lock for the whole cluster."""

import logging
import math
import os
import random
import socket
import sys
import threading
from contextlib import suppress
from time import monotonic

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._core.ids import new_id
from tarry._errors import InvalidArgument, LockTimeout, StoreUnavailable
from tarry._guards import lock_record, waiter_record
from tarry._guards.lease import Lease, release_in_store
from tarry._guards.lock_record import PREFIX, LockHolder, LockRecord
from tarry._guards.per_process import PerProcess
from tarry._guards.waiter_record import WaitingCallers
from tarry._guards.waiters import LockCaller, LockWaiters, WaiterQueue
from tarry._stores.contract import Transaction

log = logging.getLogger("tarry")

LEASE = 15.0
WAIT = 30.0  # longer than the lease of a holder that has died
_SHORTEST_LEASE = 0.1
_FIRST_POLL = 0.02  # a notification can be missed while the listener connects
_POLL = 1.0
_POLL_WITHOUT_NOTIFICATIONS = 0.1


class Lock:
    """A named lock for the whole cluster. Get one from `app.lock`.

    Use it in `with` or `async with`. Threads and tasks may share one object. It is not reentrant.

    Example:
        with app.lock("payroll") as lease:
            for employee in employees:
                lease.check()
                pay(employee)
    """

    def __init__(
        self, waiters: PerProcess[LockWaiters], name: str, wait: Duration | None, lease: Duration
    ) -> None:
        self.name = checks.name(name, "a lock's name")
        self._waiters = waiters
        self._wait = math.inf if wait is None else checks.seconds(wait, "wait")
        self._lease = checks.seconds(lease, "lease")
        if self._lease < _SHORTEST_LEASE:
            raise InvalidArgument(f"lease must be at least {_SHORTEST_LEASE} s, got {lease!r}")
        self._entered: list[tuple[object, Lease]] = []

    def acquire(self) -> Lease:
        """Wait for the lock and take it. It is renewed until you release the returned lease.

        Raises:
            LockTimeout: The lock was not free within `wait`.
            StoreUnavailable: The store is down. With `wait=None` it keeps waiting instead.
        """
        acquisition, woken = _Acquisition(self), threading.Event()
        try:
            with acquisition.waiters.join_queue(self.name, woken.set, acquisition.waiter) as queue:
                while True:
                    woken.clear()
                    last = acquisition.is_overdue()
                    if queue.may_try(woken.set) or last:
                        try:
                            if lease := acquisition.try_acquire(queue, last):
                                return lease
                        except StoreUnavailable as error:
                            acquisition.handle_outage(error)
                    woken.wait(acquisition.next_wait(queue.first == woken.set))
        except BaseException:
            acquisition.cancel()
            raise

    async def aacquire(self) -> Lease:
        """The async form of `acquire`. Waiting uses no thread, and can be cancelled."""
        import asyncio

        acquisition, woken, loop = _Acquisition(self), asyncio.Event(), asyncio.get_running_loop()
        offload = self._waiters.core.offload

        def wake() -> None:
            with suppress(RuntimeError):  # its loop has closed
                loop.call_soon_threadsafe(woken.set)

        try:
            with acquisition.waiters.join_queue(self.name, wake, acquisition.waiter) as queue:
                while True:
                    woken.clear()
                    last = acquisition.is_overdue()
                    if queue.may_try(wake) or last:
                        try:
                            if lease := await offload(acquisition.try_acquire, queue, last):
                                return lease
                        except StoreUnavailable as error:
                            acquisition.handle_outage(error)
                    timer = loop.call_later(acquisition.next_wait(queue.first == wake), woken.set)
                    await woken.wait()
                    timer.cancel()
        except (asyncio.CancelledError, LockTimeout):
            # Not awaited: a request that is under way may take long, and may yet win the lock.
            offload.submit(acquisition.cancel)
            raise

    def __enter__(self) -> Lease:
        """Take the lock as `acquire` does, and release it at the end of the block."""
        return self._push(self.acquire())

    def __exit__(self, *_: object) -> None:
        self._pop().release()

    async def __aenter__(self) -> Lease:
        """Take the lock as `aacquire` does, and release it at the end of the block."""
        return self._push(await self.aacquire())

    async def __aexit__(self, *_: object) -> None:
        await self._pop().arelease()

    def _push(self, lease: Lease) -> Lease:
        self._entered.append((_caller(), lease))
        return lease

    def _pop(self) -> Lease:
        """The caller's own lease. There are several only if one was lost."""
        caller, entered = _caller(), list(self._entered)
        entry = next((e for e in reversed(entered) if e[0] is caller), entered[0])
        self._entered.remove(entry)
        return entry[1]

    def __repr__(self) -> str:
        return f"<Lock {self.name!r}>"


def _caller() -> object:
    asyncio = sys.modules.get("asyncio")
    with suppress(RuntimeError):
        if asyncio and (task := asyncio.current_task()):
            return task
    return threading.current_thread()


class _Acquisition:
    """One caller's attempts to get a lock."""

    def __init__(self, lock: Lock) -> None:
        self.waiters = lock._waiters.get()
        self._store, self._name = self.waiters.store, lock.name
        self._wait, self._length = lock._wait, lock._lease
        self._me = LockHolder(new_id(), socket.gethostname(), os.getpid())
        self._me.job = lock._waiters.core.current_job()
        self._began, self._poll = monotonic(), _FIRST_POLL
        self.waiter = LockCaller(self._me.id, self._me.job, self._began)
        self._mutex = threading.Lock()  # makes `cancel` wait for a request that is running
        self._lease: Lease | None = None
        self._in_store = self._cancelled = self._warned = False

    def is_overdue(self) -> bool:
        return monotonic() >= self._began + self._wait

    def try_acquire(self, queue: WaiterQueue, last: bool) -> Lease | None:
        with self._mutex:
            if self._cancelled:
                return None
            requested_at, record = self._request(queue, last)
            if self._own_hold(record) and monotonic() - requested_at > self._length / 2:
                # A slow start has used up much of the lease.
                requested_at, record = self._request(queue, last)
            if holder := self._own_hold(record):
                renewer = self.waiters.renewer
                self._lease = Lease(renewer, self._name, holder, self._length, requested_at)
                renewer.add(self._lease)
                return self._lease
        if last:
            by = record.holder
            why = f"process {by.pid} on {by.host} holds it" if by else "another waiter is next"
            raise LockTimeout(f"lock {self._name!r} was not free within {self._wait:g} s: {why}")
        self.waiters.listen()
        return None

    def _request(self, queue: WaiterQueue, last: bool) -> tuple[float, LockRecord]:
        name, requested_at = self._name, monotonic()
        waited = 0.0 if last else requested_at - self._began
        self._in_store = True  # assume so, in case the request is interrupted
        listed = queue.listed
        is_due = not listed or requested_at - listed[1] >= waiter_record.RENEW_AFTER
        if is_due := is_due and waited >= waiter_record.LIST_AFTER:
            listed = queue.listed = listed[0] if listed else self._me.id, requested_at

        def decide(tx: Transaction) -> LockRecord:
            record = lock_record.acquire(tx, name, self._me, self._length, waited)
            leaves = last or self._own_hold(record) is not None
            if listed and (is_due or leaves):
                waiter_record.save(tx, listed[0], self._callers(queue, leaves))
            return record

        record = self._store.transact(
            decide, records=[PREFIX + name, lock_record.counter_key(name)]
        )
        self._in_store = any(p and p.id == self._me.id for p in (record.holder, record.next_waiter))
        self._warned = False
        return requested_at, record

    def _callers(self, queue: WaiterQueue, without_me: bool) -> WaitingCallers:
        now, me = monotonic(), self._me
        waiters = [w for w in list(queue.waiters.values()) if not (without_me and w.id == me.id)]
        first = [(w.job, now - w.began) for w in waiters[: waiter_record.MOST_LISTED]]
        return WaitingCallers(self._name, me.host, me.pid, len(waiters), first)

    def _own_hold(self, record: LockRecord) -> LockHolder | None:
        return record.holder if record.holder and record.holder.id == self._me.id else None

    def handle_outage(self, error: StoreUnavailable) -> None:
        """Raise the error, unless the caller waits for ever."""
        if self._wait != math.inf:
            self._in_store = False  # removing it would take a second timeout
            raise error
        if not self._warned:
            log.warning("Still waiting for lock %r: %s", self._name, error)
        self._warned = True

    def next_wait(self, first: bool) -> float:
        poll = _POLL
        if first:
            poll = min(self._poll, _POLL if self._store.pushes else _POLL_WITHOUT_NOTIFICATIONS)
            self._poll = poll * 2
        return max(0.0, min(poll * random.uniform(0.75, 1), self._began + self._wait - monotonic()))

    def cancel(self) -> None:
        with self._mutex:
            self._cancelled = True
        if self._lease:
            self._lease.release()
        elif self._in_store:
            release_in_store(self._store, self._name, self._me.id)

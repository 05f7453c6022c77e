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
from tarry._guards import lock_record
from tarry._guards.lease import Lease, give_up
from tarry._guards.local import Local
from tarry._guards.lock_record import PREFIX, Holder, LockRecord
from tarry._guards.waiters import Waiters

log = logging.getLogger("tarry")

LEASE = 15.0
WAIT = 30.0  # outlasts the lease of a holder that has died
_SHORTEST_LEASE = 0.1
_FIRST_POLL = 0.02  # a hint is missed while the listener is still connecting
_POLL = 1.0
_POLL_WITHOUT_HINTS = 0.1


class Lock:
    """A named lock, for `with` or `async with`. Threads and tasks may share one object."""

    def __init__(
        self, waiters: Local[Waiters], name: str, wait: Duration | None, lease: Duration
    ) -> None:
        self.name = checks.name(name, "a lock's name")
        self._waiters = waiters
        self._wait = math.inf if wait is None else checks.seconds(wait, "wait")
        self._lease = checks.seconds(lease, "lease")
        if self._lease < _SHORTEST_LEASE:
            raise InvalidArgument(f"lease must be at least {_SHORTEST_LEASE} s, got {lease!r}")
        self._entered: list[tuple[object, Lease]] = []

    def acquire(self) -> Lease:
        """Take the lock, or raise `LockTimeout`. It is renewed until the lease is released."""
        bid, woken = _Bid(self), threading.Event()
        try:
            with bid.waiters.line(self.name, woken.set) as line:
                while True:
                    woken.clear()
                    last = bid.is_overdue()
                    if line.may_ask(woken.set) or last:
                        try:
                            if lease := bid.ask(last):
                                return lease
                        except StoreUnavailable as error:
                            bid.bear(error)
                    woken.wait(bid.pause(line.first == woken.set))
        except BaseException:
            bid.withdraw()
            raise

    async def aacquire(self) -> Lease:
        import asyncio

        bid, woken, loop = _Bid(self), asyncio.Event(), asyncio.get_running_loop()
        offload = self._waiters.core.offload

        def wake() -> None:
            with suppress(RuntimeError):  # its loop was closed under it
                loop.call_soon_threadsafe(woken.set)

        try:
            with bid.waiters.line(self.name, wake) as line:
                while True:
                    woken.clear()
                    last = bid.is_overdue()
                    if line.may_ask(wake) or last:
                        try:
                            if lease := await offload(bid.ask, last):
                                return lease
                        except StoreUnavailable as error:
                            bid.bear(error)
                    timer = loop.call_later(bid.pause(line.first == wake), woken.set)
                    await woken.wait()
                    timer.cancel()
        except (asyncio.CancelledError, LockTimeout):
            # Not awaited: a request that is under way may take long, and may yet win the lock.
            offload.submit(bid.withdraw)
            raise

    def __enter__(self) -> Lease:
        return self._push(self.acquire())

    def __exit__(self, *_: object) -> None:
        self._pop().release()

    async def __aenter__(self) -> Lease:
        return self._push(await self.aacquire())

    async def __aexit__(self, *_: object) -> None:
        await self._pop().arelease()

    def _push(self, lease: Lease) -> Lease:
        self._entered.append((_caller(), lease))
        return lease

    def _pop(self) -> Lease:
        """There are several only after one was lost, and then none may release another's."""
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


class _Bid:
    """One caller's effort to get a lock."""

    def __init__(self, lock: Lock) -> None:
        self.waiters = lock._waiters.get()
        self._store, self._name = self.waiters.store, lock.name
        self._wait, self._length = lock._wait, lock._lease
        self._me = Holder(new_id(), socket.gethostname(), os.getpid())
        self._began, self._poll = monotonic(), _FIRST_POLL
        self._mutex = threading.Lock()  # puts a withdrawal after the request that is under way
        self._lease: Lease | None = None
        self._on_record = self._withdrawn = self._warned = False

    def is_overdue(self) -> bool:
        return monotonic() >= self._began + self._wait

    def ask(self, last: bool) -> Lease | None:
        with self._mutex:
            if self._withdrawn:
                return None
            asked_at, record = self._take(last)
            if self._won(record) and monotonic() - asked_at > self._length / 2:
                asked_at, record = self._take(last)  # a slow start has used up much of the lease
            if holder := self._won(record):
                renewer = self.waiters.renewer
                self._lease = Lease(renewer, self._name, holder, self._length, asked_at)
                renewer.add(self._lease)
                return self._lease
        if last:
            by = record.holder
            why = f"process {by.pid} on {by.host} holds it" if by else "another waiter is next"
            raise LockTimeout(f"lock {self._name!r} was not free within {self._wait:g} s: {why}")
        self.waiters.listen()
        return None

    def _take(self, last: bool) -> tuple[float, LockRecord]:
        name, asked_at = self._name, monotonic()
        waited = 0.0 if last else asked_at - self._began
        self._on_record = True  # for all that is known if the request is interrupted
        record = self._store.transact(
            lambda tx: lock_record.take(tx, name, self._me, self._length, waited),
            records=[PREFIX + name, lock_record.counter_key(name)],
        )
        self._on_record = any(p and p.id == self._me.id for p in (record.holder, record.heir))
        self._warned = False
        return asked_at, record

    def _won(self, record: LockRecord) -> Holder | None:
        return record.holder if record.holder and record.holder.id == self._me.id else None

    def bear(self, error: StoreUnavailable) -> None:
        """Only a candidate for leader waits out an outage."""
        if self._wait != math.inf:
            self._on_record = False  # withdrawing would take a second timeout
            raise error
        if not self._warned:
            log.warning("Still waiting for lock %r: %s", self._name, error)
        self._warned = True

    def pause(self, first: bool) -> float:
        poll = _POLL
        if first:
            poll = min(self._poll, _POLL if self._store.pushes else _POLL_WITHOUT_HINTS)
            self._poll = poll * 2
        return max(0.0, min(poll * random.uniform(0.75, 1), self._began + self._wait - monotonic()))

    def withdraw(self) -> None:
        with self._mutex:
            self._withdrawn = True
        if self._lease:
            self._lease.release()
        elif self._on_record:
            give_up(self._store, self._name, self._me.id)

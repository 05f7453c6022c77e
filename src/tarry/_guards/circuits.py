"""A process's copy of each breaker that it uses, and the thread that keeps the copies fresh."""

import logging
import threading
import time
from collections.abc import Callable
from time import monotonic

from tarry._core.core import Core
from tarry._errors import ConfigError, StoreUnavailable
from tarry._guards import breaker_record
from tarry._guards.breaker_record import CHANNEL, KEPT_FOR, PREFIX, BreakerRecord
from tarry._stores.contract import Store, Transaction

log = logging.getLogger("tarry")

Move = Callable[[BreakerRecord, float], BreakerRecord]

_POLL = 1.0
_POLL_WITHOUT_HINTS = 0.5
_FORGET_AFTER = 600.0
_AT_ONCE = 500


class Circuit:
    """One breaker in one process. Anyone may read `record`; changing it takes `mutex`."""

    __slots__ = ("mutex", "name", "record", "used")

    def __init__(self, name: str) -> None:
        self.name = name
        self.record: BreakerRecord | None = None  # until it is first read
        self.mutex = threading.Lock()
        self.used = True


class Circuits:
    def __init__(self, core: Core, store: Store) -> None:
        self.store = store
        self.by_name: dict[str, Circuit] = {}
        self._core = core
        self._ahead = time.time() - monotonic()  # the store's clock, less this process's
        self._down = self._closed = False
        self._mutex, self._woken = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, name: str) -> Circuit:
        with self._mutex:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="tarry-breakers")
                self._thread.daemon = True
                self._thread.start()
            return self.by_name.setdefault(name, Circuit(name))

    def now(self) -> float:
        """The store's time, without a round trip. A private store's clock may be a test's."""
        return monotonic() + self._ahead if self.store.shared else self.store.now()

    def read(self, circuit: Circuit) -> BreakerRecord:
        """The copy, which is fetched if there is none yet. The caller holds its mutex."""
        if circuit.record is None and not self._down:
            try:
                circuit.record = self._fetch([circuit.name])[circuit.name]
            except (StoreUnavailable, ConfigError) as error:
                self._go_down(error)
        circuit.record = circuit.record or BreakerRecord()
        return circuit.record

    def move(self, circuit: Circuit, move: Move) -> BreakerRecord:
        """Change the shared record, or with the store down the copy. The caller holds its mutex."""
        if not self._down:
            try:
                return self.move_shared(circuit, move)
            except (StoreUnavailable, ConfigError) as error:
                self._go_down(error)
        old = self.read(circuit)
        return _adopt(circuit, old, move(old, self.now()))

    def move_shared(self, circuit: Circuit, move: Move) -> BreakerRecord:
        old, new, now = apply(self.store, circuit.name, move)
        self._ahead = now - monotonic()
        return _adopt(circuit, old, new)

    def _go_down(self, error: Exception) -> None:
        if not self._down:
            log.warning("Breakers work per process until the store is back: %s", error)
        self._down = True

    def _fetch(self, names: list[str]) -> dict[str, BreakerRecord]:
        found: dict[str, bytes] = {}
        for start in range(0, len(names), _AT_ONCE):
            found |= self.store.read([PREFIX + name for name in names[start : start + _AT_ONCE]])
        records = {name: breaker_record.decode(found.get(PREFIX + name)) for name in names}
        if any(record.opened_at is not None for record in records.values()):
            self._ahead = self.store.now() - monotonic()
        return records

    def _run(self) -> None:
        stop_listening = self.store.listen(CHANNEL, self._hear)
        forget_at = monotonic() + _FORGET_AFTER
        while True:
            self._woken.wait(_POLL if self._down or self.store.pushes else _POLL_WITHOUT_HINTS)
            self._woken.clear()
            with self._mutex:
                if self._closed or self._core.opened is not self.store:
                    self.by_name = {}
                elif monotonic() >= forget_at and not self._down:
                    self.by_name = {name: c for name, c in self.by_name.items() if c.used}
                    for circuit in self.by_name.values():
                        circuit.used = False
                    forget_at = monotonic() + _FORGET_AFTER
                if not (circuits := list(self.by_name.values())):
                    self._thread = None
                    break
            try:
                self._refresh(circuits)
            except Exception as error:
                self._go_down(error)
        stop_listening()

    def _hear(self, name: str) -> None:
        if not name or name in self.by_name:
            self._woken.set()

    def _refresh(self, circuits: list[Circuit]) -> None:
        if self._down:
            # A store that is full or locked still answers reads.
            self.store.transact(lambda tx: tx.put("breakers", b"{}", tx.now + KEPT_FOR))
            self._down = False
            log.info("Breakers are shared again")
        copies = [(circuit, circuit.record) for circuit in circuits]
        fresh = self._fetch([circuit.name for circuit in circuits])
        for circuit, copy in copies:
            # A caller that has been to the store meanwhile may know better.
            if circuit.mutex.acquire(blocking=False):
                if circuit.record is copy:
                    circuit.record = fresh[circuit.name]
                circuit.mutex.release()

    def close(self) -> None:
        thread, self._closed = self._thread, True
        self._woken.set()
        if thread and self._core.opened is self.store:
            thread.join()  # or a read that is under way could open the store again


def apply(store: Store, name: str, move: Move) -> tuple[BreakerRecord, BreakerRecord, float]:
    """Make a move in the store. Return the record before and after, and the time."""

    def decide(tx: Transaction) -> tuple[BreakerRecord, BreakerRecord, float]:
        old = breaker_record.decode(tx.records.get(PREFIX + name))
        breaker_record.save(tx, name, old, new := move(old, tx.now))
        return old, new, tx.now

    old, new, now = store.transact(decide, records=[PREFIX + name])
    if (old.changed, old.probe) != (new.changed, new.probe):
        store.publish(CHANNEL, name)
    return old, new, now


def _adopt(circuit: Circuit, old: BreakerRecord, new: BreakerRecord) -> BreakerRecord:
    circuit.record = new
    if old.opened_at is None and new.opened_at is not None:
        log.warning("The %s", breaker_record.opening(circuit.name, new))
    elif old.opened_at is not None and new.opened_at is None:
        log.info("The breaker %r closed", circuit.name)
    return new

"""Keeping this process's leases alive, and watching the ones that it waits for.

Each takes one request for all keys together, however many callers there are.
"""

from tarry._cache import entries
from tarry._cache.address import LEASES
from tarry._cache.entries import Lease, decoded
from tarry._cache.flights import Flight, Signal
from tarry._cache.ticker import Ticker
from tarry._errors import StoreUnavailable
from tarry._stores.contract import Store, Transaction

ENDED = "cache-loaded"  # the channel for the name of an entry whose awaited lease has ended

_RENEW_EVERY = 1.0
_POLL_EVERY, _POLL_BEHIND_HINTS = 0.1, 0.25


class Leases:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: dict[Flight, str] = {}
        self._awaited: dict[Flight, Signal] = {}
        self._renewer = Ticker("leases", _RENEW_EVERY, self._renew)
        period = _POLL_BEHIND_HINTS if store.pushes else _POLL_EVERY
        self._watcher = Ticker("waits", period, self._watch)

    def hold(self, flight: Flight, token: str) -> None:
        """Renew the lease until the flight lands, and then release it if it is still there."""
        self._held[flight] = token
        self._renewer.start()
        flight.listen(lambda: self._renewer.hurry() if flight in self._held else None)

    def ended(self, flight: Flight, lease: Lease | None) -> None:
        self._held.pop(flight, None)
        if lease and lease.awaited:
            self._store.publish(ENDED, flight.address.name)

    def expect(self, flight: Flight) -> Signal:
        """Called before asking for the lease, so that no hint can slip by."""
        flight.wake = self._awaited[flight] = Signal()
        return flight.wake

    def watch(self) -> None:
        self._watcher.start()

    def forget(self, flight: Flight) -> None:
        flight.wake = None
        self._awaited.pop(flight, None)

    def hear(self, name: str) -> None:
        if not name:
            self._watcher.hurry()
        for flight, wake in self._awaited.copy().items():
            if flight.address.lease == LEASES + name:
                wake.fire()

    def close(self) -> None:
        self._watcher.stop()
        self._renewer.stop()
        for wake in self._awaited.copy().values():
            wake.fire()

    def _renew(self) -> bool:
        held = [(flight, token, flight.fired) for flight, token in self._held.copy().items()]

        def decide(tx: Transaction) -> dict[Flight, Lease | None]:
            released = {}
            for flight, token, landed in held:
                if landed:
                    released[flight] = entries.release(tx, flight.address.lease, token)
                else:
                    entries.renew(tx, flight.address.lease, token)
            return released

        if held:
            released: dict[Flight, Lease | None] = {it: None for it, _, landed in held if landed}
            try:
                keys = {flight.address.lease for flight, _, _ in held}
                released = self._store.transact(decide, records=keys)
            finally:  # one that could not be released lapses
                for flight, lease in released.items():
                    self.ended(flight, lease)
        return bool(self._held)

    def _watch(self) -> bool:
        awaited = [(it.address.lease, it.lease, wake) for it, wake in self._awaited.copy().items()]
        awaited = [(key, token, wake) for key, token, wake in awaited if token]
        try:
            records = self._store.read({key for key, _, _ in awaited}) if awaited else {}
        except StoreUnavailable:
            records = {}
        for key, token, wake in awaited:
            lease = decoded(records.get(key), Lease)
            if lease is None or lease.token != token:
                wake.fire()
        return bool(self._awaited)

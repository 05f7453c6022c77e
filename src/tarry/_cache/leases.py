"""Renewing this process's load leases, and watching the leases that it waits for.

Each of the two takes one request for all keys, however many callers there are.
"""

from tarry._cache import entries
from tarry._cache.address import LEASES
from tarry._cache.background import OnDemandThread
from tarry._cache.entries import LoadLease
from tarry._cache.records import try_decode
from tarry._cache.single_flight import OneShotEvent, SingleFlight
from tarry._errors import StoreUnavailable
from tarry._stores.contract import Store, Transaction

LEASE_ENDED = "cache-loaded"  # the channel for the name of an entry whose awaited lease has ended

_RENEW_EVERY = 1.0
_POLL_EVERY, _POLL_WITH_NOTIFICATIONS = 0.1, 0.25


class LoadLeases:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: dict[SingleFlight, str] = {}
        self._awaited: dict[SingleFlight, OneShotEvent] = {}
        self._renewer = OnDemandThread("leases", _RENEW_EVERY, self._renew)
        period = _POLL_WITH_NOTIFICATIONS if store.pushes else _POLL_EVERY
        self._watcher = OnDemandThread("waits", period, self._watch)

    def hold(self, flight: SingleFlight, token: str) -> None:
        """Renew the lease until the load completes. Then release it, if it is still held."""
        self._held[flight] = token
        self._renewer.start()
        flight.listen(lambda: self._renewer.run_now() if flight in self._held else None)

    def ended(self, flight: SingleFlight, lease: LoadLease | None) -> None:
        self._held.pop(flight, None)
        if lease and lease.awaited:
            self._store.publish(LEASE_ENDED, flight.address.name)

    def expect(self, flight: SingleFlight) -> OneShotEvent:
        """Call this before asking for the lease, so that no notification is missed."""
        flight.wake = self._awaited[flight] = OneShotEvent()
        return flight.wake

    def watch(self) -> None:
        self._watcher.start()

    def forget(self, flight: SingleFlight) -> None:
        flight.wake = None
        self._awaited.pop(flight, None)

    def on_notification(self, name: str) -> None:
        if not name:
            self._watcher.run_now()
        for flight, wake in self._awaited.copy().items():
            if flight.address.lease == LEASES + name:
                wake.fire()

    def close(self) -> None:
        self._watcher.stop()
        self._renewer.stop()
        self.wake_all()

    def wake_all(self) -> None:
        for wake in self._awaited.copy().values():
            wake.fire()

    def _renew(self) -> bool:
        held = [(flight, token, flight.fired) for flight, token in self._held.copy().items()]

        def decide(tx: Transaction) -> dict[SingleFlight, LoadLease | None]:
            released = {}
            for flight, token, completed in held:
                if completed:
                    released[flight] = entries.release(tx, flight.address.lease, token)
                else:
                    entries.renew(tx, flight.address.lease, token)
            return released

        if held:
            released: dict[SingleFlight, LoadLease | None] = {
                it: None for it, _, completed in held if completed
            }
            try:
                keys = {flight.address.lease for flight, _, _ in held}
                released = self._store.transact(decide, records=keys)
            finally:  # a lease that could not be released will expire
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
            lease = try_decode(records.get(key), LoadLease)
            if lease is None or lease.token != token:
                wake.fire()
        return bool(self._awaited)

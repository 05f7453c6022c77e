"""Schedules that tarry's cron cannot express. The worker that holds a lock runs them with Celery's
own scheduler: django-celery-beat's, or one for entries such as `solar`.
"""

import contextlib
from datetime import datetime
from typing import Any

from celery import beat, signals

from tarry._app import App
from tarry._errors import LockTimeout, TarryError
from tarry._guards.lease import Lease
from tarry._stores.contract import Store, Transaction
from tarry.contrib.celery._lifecycle import close_django_connections
from tarry.contrib.celery._message import key_of

LOCK = "celery.beat"
_LAST_RUN = "celery/beat/"
_LONGEST_PAUSE = 5.0
_TRY_LOCK_EVERY = 1.0


class _StoredScheduler(beat.Scheduler):
    """Keeps the time of each entry's last run in the store, where the next leader finds it."""

    def __init__(self, celery: Any, store: Store, entries: dict[str, Any]) -> None:
        super().__init__(celery, dict(entries), lazy=True, sync_every_tasks=1)
        self._records = store
        keys = {name: _LAST_RUN + key_of(name) for name in entries}
        found = store.read(keys.values())
        for name, key in keys.items():
            if key in found:
                entries[name].last_run_at = datetime.fromisoformat(found[key].decode())
        self.sync()

    def sync(self) -> None:
        def decide(tx: Transaction) -> None:
            for name, entry in self.schedule.items():
                tx.put(_LAST_RUN + key_of(name), entry.last_run_at.isoformat().encode())

        self._records.transact(decide)


class BeatLeader:
    """`entries` is None for a project that has a scheduler of its own."""

    def __init__(self, celery: Any, app: App, entries: dict[str, Any] | None, lease: float) -> None:
        self._celery, self._app, self._entries = celery, app, entries
        self._lock = app.lock(LOCK, wait=0, lease=lease)
        self._lease: Lease | None = None
        self._scheduler: Any = None

    def step(self) -> float:
        if self._lease and not self._lease.held:
            self._scheduler = None  # without saving, because the new leader knows better
            self.close()
        if self._lease is None:
            try:
                self._lease = self._lock.acquire()
            except LockTimeout:
                return _TRY_LOCK_EVERY
        try:
            self._scheduler = self._scheduler or self._start()
            return max(min(float(self._scheduler.tick() or 0), _LONGEST_PAUSE), 0)
        except Exception:
            self._scheduler = None
            close_django_connections()
            raise

    def _start(self) -> Any:
        if self._entries is not None:
            return _StoredScheduler(self._celery, self._app._core.store, self._entries)
        service = beat.Service(self._celery, scheduler_cls=self._celery.conf.beat_scheduler)
        service.scheduler.sync_every_tasks = 1  # or the next leader would send the task again
        signals.beat_init.send(sender=service)
        return service.scheduler

    def close(self) -> None:
        scheduler, lease, self._scheduler, self._lease = self._scheduler, self._lease, None, None
        try:
            if scheduler:
                scheduler.close()
        finally:
            close_django_connections()
            with contextlib.suppress(TarryError):
                if lease:
                    lease.release()

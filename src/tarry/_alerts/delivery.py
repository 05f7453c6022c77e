"""Turning posted events into alerts: it groups, logs and stores them, and calls handlers."""

import contextlib
import logging
from collections.abc import Sequence
from functools import partial

import msgspec

from tarry._alerts import grouping, history
from tarry._alerts.alert import Alert
from tarry._alerts.grouping import AlertGroups
from tarry._alerts.handlers import AlertHandler
from tarry._alerts.presence import Presence
from tarry._core.alerting import PREFIX, AlertEvent
from tarry._core.checks import printable
from tarry._core.ids import new_id
from tarry._errors import StoreUnavailable
from tarry._jobs.state import queues
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.maintenance import WorkerInfo
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import NewJob
from tarry._stores.partial_outage import partial_lists

log = logging.getLogger("tarry")

QUEUE = "alerts"
_PRIORITY = 100
_BATCH_SIZE = 500
_POLL = 1.0


class AlertDelivery:
    def __init__(
        self, engine: Engine, handlers: Sequence[AlertHandler], worker: WorkerInfo
    ) -> None:
        self._engine, self._handlers, self._queues = engine, handlers, worker.queues
        self._store = engine.core.store
        # Workers publish their handlers. So a worker of another service can enqueue jobs for them.
        self._presence = Presence(engine, "alert-handlers/", worker)
        self._failed = False

    def step(self) -> float:
        self._failed = True
        if self._handlers:
            self._presence.publish(msgspec.json.encode(self._own_handlers(paused=set())))
        with partial_lists():
            keys = [record.key for record in self._store.scan(PREFIX, _BATCH_SIZE, values=False)]
        if keys or self._has_due_group():
            decide = partial(self._decide, keys, self._all_handlers())
            for alert in self._engine.transact(decide, records=[grouping.KEY, *keys]):
                extra = {"job_id": alert.job_id} if alert.job_id else {}
                # Each failed job already has a line of its own.
                level = logging.DEBUG if alert.kind == "job_failed" else logging.ERROR
                log.log(level, "Alert %s", printable(str(alert)), extra=extra)
        self._failed = False
        return 0 if len(keys) == _BATCH_SIZE else _POLL

    def close(self) -> None:
        if not self._failed:  # otherwise a shutdown would wait for a store that is down
            with contextlib.suppress(StoreUnavailable):
                self.step()
            self._presence.remove()

    def _has_due_group(self) -> bool:
        data = self._store.read([grouping.KEY]).get(grouping.KEY)
        return bool(data and msgspec.json.decode(data, type=AlertGroups).any_due(self._store.now()))

    def _own_handlers(self, paused: set[str]) -> list[AlertHandler]:
        """Give each handler a queue that this worker serves. Prefer the queue for alerts."""
        queue = min(self._queues, key=lambda q: (q in paused, q != QUEUE), default=QUEUE)
        return [msgspec.structs.replace(h, queue=h.queue or queue) for h in self._handlers]

    def _all_handlers(self) -> list[AlertHandler]:
        values = self._presence.read_others()
        others = [
            h for value in values for h in msgspec.json.decode(value, type=list[AlertHandler])
        ]
        own = self._own_handlers(queues.paused(self._store) if self._queues else set())
        return list({handler.task: handler for handler in others + own}.values())

    def _decide(
        self, keys: list[str], handlers: list[AlertHandler], tx: JobTransaction
    ) -> list[Alert]:
        groups = tx.load_record(grouping.KEY, AlertGroups) or AlertGroups()
        alerts = groups.pop_due(tx.now)
        for key in keys:
            if event := tx.load_record(key, AlertEvent):  # None if another worker has handled it
                groups.add(event)
                tx.save_record(key, None)
        alerts += groups.pop_due(tx.now)
        tx.save_record(grouping.KEY, groups if groups.kinds else None)
        for alert in alerts:
            history.add(tx.raw, alert)
            for handler in handlers:
                if handler.wants(alert):
                    call = self._engine.core.cipher.seal(
                        msgspec.json.encode({"args": {"alert": alert}})
                    )
                    job = NewJob(new_id(), handler.task, handler.queue or QUEUE, _PRIORITY, call)
                    tx.add(LoadedJob(job.row(tx.now)))
        return alerts

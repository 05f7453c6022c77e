"""The duty that turns posted events into alerts: grouped, logged, kept, and given to handlers."""

import contextlib
import logging
from collections.abc import Sequence
from functools import partial

import msgspec

from tarry._alerts import grouping, history
from tarry._alerts.alert import Alert
from tarry._alerts.grouping import Groups
from tarry._alerts.handlers import Handler
from tarry._alerts.presence import Presence
from tarry._core.alerting import PREFIX, Posted
from tarry._core.checks import printable
from tarry._core.ids import new_id
from tarry._errors import StoreUnavailable
from tarry._jobs import queues
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.feature import WorkerInfo
from tarry._stores.contract import NewJob

log = logging.getLogger("tarry")

QUEUE = "alerts"
_PRIORITY = 100
_AT_ONCE = 500
_POLL = 1.0


class Delivery:
    def __init__(self, engine: Engine, handlers: Sequence[Handler], worker: WorkerInfo) -> None:
        self._engine, self._handlers, self._served = engine, handlers, worker.queues
        self._store = engine.core.store
        # So that every handler hears of an alert, whichever service's worker comes upon it.
        self._presence = Presence(self._store, "alert-handlers/", worker)
        self._failed = False

    def step(self) -> float:
        self._failed = True
        if self._handlers:
            self._presence.show(msgspec.json.encode(self._own_handlers(paused=set())))
        keys = [record.key for record in self._store.scan(PREFIX, _AT_ONCE, values=False)]
        if keys or self._quiet_has_ended():
            decide = partial(self._decide, keys, self._all_handlers())
            for alert in self._engine.change(decide, records=[grouping.KEY, *keys]):
                extra = {"job_id": alert.job_id} if alert.job_id else {}
                log.error("Alert %s", printable(str(alert)), extra=extra)
        self._failed = False
        return 0 if len(keys) == _AT_ONCE else _POLL

    def close(self) -> None:
        if not self._failed:  # or stopping would wait for a store that is down
            with contextlib.suppress(StoreUnavailable):
                self.step()
            self._presence.withdraw()

    def _quiet_has_ended(self) -> bool:
        data = self._store.read([grouping.KEY]).get(grouping.KEY)
        at = msgspec.json.decode(data, type=Groups).next_time() if data else None
        return at is not None and at <= self._store.now()

    def _own_handlers(self, paused: set[str]) -> list[Handler]:
        """In a queue that this worker serves, and if it can, one that no backlog shares."""
        queue = min(self._served, key=lambda q: (q in paused, q != QUEUE), default=QUEUE)
        return [msgspec.structs.replace(h, queue=h.queue or queue) for h in self._handlers]

    def _all_handlers(self) -> list[Handler]:
        notes = self._presence.others()
        others = [h for note in notes for h in msgspec.json.decode(note, type=list[Handler])]
        own = self._own_handlers(queues.paused(self._store) if self._served else set())
        return list({handler.task: handler for handler in others + own}.values())

    def _decide(self, keys: list[str], handlers: list[Handler], change: Change) -> list[Alert]:
        groups = change.load(grouping.KEY, Groups) or Groups()
        alerts = groups.release(change.now)
        for key in keys:
            if event := change.load(key, Posted):  # or another worker has taken it
                groups.add(event)
                change.store(key, None)
        alerts += groups.release(change.now)
        change.store(grouping.KEY, groups if groups.kinds else None)
        for alert in alerts:
            history.remember(change.tx, alert)
            for handler in handlers:
                if handler.wants(alert):
                    call = self._engine.core.cipher.seal(
                        msgspec.json.encode({"args": {"alert": alert}})
                    )
                    job = NewJob(new_id(), handler.task, handler.queue or QUEUE, _PRIORITY, call)
                    change.add(Entry(job.row(change.now)))
        return alerts

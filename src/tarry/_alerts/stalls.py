"""Finding queues that have stopped moving. One that is merely long has not."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from tarry._core.alerting import post_alert, span
from tarry._jobs import activity, queues, workers
from tarry._jobs.change import Change
from tarry._jobs.engine import Engine
from tarry._stores.contract import JobFilter, State, Store

STALLED_AFTER = 300.0
_REMIND_AFTER = 3600.0
_LOOK_EVERY = 10.0
_PREFIX = "alert-stall/"

Patience = Mapping[str | None, float]  # seconds by queue, and under None for the rest


class Stall(NamedTuple):
    queue: str
    since: float  # when its first job became ready
    message: str


def find(store: Store, patience: Patience) -> list[Stall]:
    """Queues whose first job has waited too long, while none of their jobs started or ended."""
    outlook = store.poll()
    now, default = outlook.now, patience.get(None, STALLED_AFTER)
    cutoffs = {queue: now - patience.get(queue, default) for queue in outlook.ready}
    slow = {queue for queue, since in outlook.ready.items() if since < cutoffs[queue]}
    if not slow:
        return []
    slow -= queues.paused(store)
    for start, bucket in activity.recent(store).items():
        ended = {queue for queue, done in bucket.items() if done.succeeded or done.failed}
        slow -= {queue for queue in ended & slow if start + activity.BUCKET > cutoffs[queue]}
    live = [worker for worker in workers.registered(store) if worker.is_live(now)]
    stalls = []
    for queue in sorted(slow):
        running = store.find(JobFilter(State.RUNNING, queue), 1000)
        if any((row.started_at or 0) > cutoffs[queue] for row in running):
            continue
        serving = [worker for worker in live if queue in (worker.queues or [queue])]
        if not serving:
            cause = "no live worker serves it"
        elif all(worker.running >= worker.slots for worker in serving):
            cause = "every slot of its workers is taken"
        else:
            cause = "its workers are not claiming"
        since = outlook.ready[queue]
        message = f"queue {queue} has stalled: its first job has waited {span(now - since)}"
        stalls.append(Stall(queue, since, f"{message}, and {cause}"))
    return stalls


class StallWatch:
    def __init__(self, engine: Engine, patience: Patience) -> None:
        self._engine, self._patience = engine, patience
        self._seen: set[tuple[str, float]] = set()

    def step(self) -> float:
        stalls = find(self._engine.core.store, self._patience)
        # Only when seen twice: a worker that has just started has yet to claim anything.
        if lasting := [stall for stall in stalls if stall[:2] in self._seen]:
            keys = [_PREFIX + stall.queue for stall in lasting]
            self._engine.change(partial(_report, lasting), records=keys)
        self._seen = {stall[:2] for stall in stalls}
        return min([_LOOK_EVERY, *self._patience.values()])


def _report(stalls: list[Stall], change: Change) -> None:
    for stall in stalls:
        key, mark = _PREFIX + stall.queue, b'{"since":%.3f}' % stall.since
        if change.record(key) != mark:
            change.tx.put(key, mark, change.now + _REMIND_AFTER)
            post_alert(change.tx, "queue_stalled", stall.queue, stall.message)

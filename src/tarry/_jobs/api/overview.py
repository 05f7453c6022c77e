"""The state of every queue and worker, for the CLI, the dashboard and the metrics."""

from datetime import datetime

import msgspec

from tarry._core.checks import moment
from tarry._errors import TarryError
from tarry._jobs.model.worker_record import registered
from tarry._jobs.state import lines
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.queues import paused
from tarry._stores.contract import State, Store


class QueueStatus(msgspec.Struct):
    name: str
    paused: bool
    counts: dict[State, int]
    broker: int | None  # messages that wait there; None if it has no such queue or did not answer
    wait: float | None  # seconds for which the queue's first job has been ready


class Overview(msgspec.Struct):
    now: float
    queues: list[QueueStatus]
    broker_error: str | None

    def total(self, state: State) -> int:
        return sum(queue.counts[state] for queue in self.queues)


def overview(engine: Engine) -> Overview:
    store = engine.core.store
    polled, counts, stopped = lines.poll(store), store.count(), paused(store)
    try:
        backlog, broker_error = engine.broker.backlog() if engine.broker else {}, None
    except TarryError as error:  # a broker that is down must not hide the state of the store
        backlog, broker_error = {}, str(error)
    declared = {task.policy.queue for task in engine.tasks.values()}
    queues = [
        QueueStatus(
            name,
            name in stopped,
            {state: counts.get(name, {}).get(state, 0) for state in State},
            backlog.get(name),
            polled.now - polled.ready[name] if name in polled.ready else None,
        )
        for name in sorted({*counts, *stopped, *declared, *backlog})
    ]
    return Overview(polled.now, queues, broker_error)


class WorkerStatus(msgspec.Struct):
    id: str
    host: str
    pid: int
    queues: tuple[str, ...]  # empty for all
    slots: int
    lease: float
    started: datetime
    seen: datetime
    running: int
    stopping: bool
    live: bool

    @property
    def state(self) -> str:
        return "lost" if not self.live else "stopping" if self.stopping else "live"


def worker_statuses(store: Store, now: float) -> list[WorkerStatus]:
    return [
        WorkerStatus(
            w.id, w.host, w.pid, w.queues, w.slots, w.lease, moment(w.started), moment(w.seen),
            w.running, w.stopping, w.is_live(now),
        )
        for w in registered(store)
    ]  # fmt: skip

"""A worker's thread that moves messages into the store, as fast as their jobs are claimed."""

import queue as queues
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from time import monotonic

from tarry._brokers.arrivals import Arrivals
from tarry._brokers.contract import Broker, Consumer
from tarry._jobs.queues import PAUSED
from tarry._stores.contract import NewJob, State, Store

_STRETCH = 250  # jobs from one marker to the next
_STRETCHES = 6  # taken in and not yet claimed: enough to keep the largest claims full
_WAIT = 0.1
_ATTEND = 0.5  # how often a consumer is called while no queue has room
_PAUSES_EVERY = 0.5


class Window:
    """Whether the jobs that this worker took in from one queue are being claimed.

    It follows one job in each stretch. Counting ready jobs would cost more, and a steady backlog
    of jobs enqueued straight to the store would then shut the broker's out for good.
    """

    def __init__(self) -> None:
        self._markers: deque[str] = deque()
        self._last: NewJob | None = None  # in line, within the current stretch
        self._count = 0

    def add(self, job: NewJob) -> None:
        if self._last is None or job.priority <= self._last.priority:
            self._last = job
        self._count += 1
        if self._count == _STRETCH:
            self._markers.append(self._last.id)
            self._last, self._count = None, 0

    def has_room(self, store: Store) -> bool:
        if len(self._markers) >= _STRETCHES:
            rows = store.get(self._markers).values()
            self._markers = deque(row.id for row in rows if row.state is State.READY)
        return len(self._markers) < _STRETCHES


class Intake:
    def __init__(
        self, broker: Broker, store: Store, arrivals: Arrivals, served: Sequence[str]
    ) -> None:
        self._broker, self._store, self._arrivals = broker, store, arrivals
        self._windows = {queue: Window() for queue in served}
        self._consumer: Consumer | None = None
        self._unpaused: list[str] = []
        self._pauses_due = self._attended_at = self._had_room_at = 0.0
        self._questions: queues.SimpleQueue[Future[bool]] = queues.SimpleQueue()

    def step(self) -> float:
        try:
            pause = self._take()
            if not self._questions.empty():
                drained = self._connected().is_drained(self._unpaused)
                self._questions.get().set_result(drained)
        except Exception as error:
            self.close()  # so that other workers get what this one could not store
            self._pauses_due = 0  # and it hears from the store before it takes any more
            if not self._questions.empty():
                self._questions.get().set_exception(error)
            raise
        return pause

    def _take(self) -> float:
        now, store = monotonic(), self._store
        if now >= self._pauses_due:
            paused = store.read([PAUSED + queue for queue in self._windows])
            self._unpaused = [queue for queue in self._windows if PAUSED + queue not in paused]
            self._pauses_due = now + _PAUSES_EVERY
        wanted = [queue for queue in self._unpaused if self._windows[queue].has_room(store)]
        if len(wanted) == len(self._unpaused):
            self._had_room_at = now
        # A queue that has only just filled up will soon have room again.
        soon = min(0.002 + (now - self._had_room_at) / 4, _WAIT) if self._unpaused else _WAIT
        if not wanted and now - self._attended_at < _ATTEND:
            return soon
        consumer, self._attended_at = self._connected(), now
        messages = consumer.receive(wanted, _WAIT if wanted == self._unpaused else soon)
        for job in self._arrivals.store(messages):
            self._windows[job.queue].add(job)
        consumer.acknowledge()
        return 0

    def _connected(self) -> Consumer:
        if self._consumer is None:
            self._consumer = self._broker.consumer(self._windows)
        return self._consumer

    def has_drained(self) -> bool:
        """Asked from another thread. If so, all that the broker had is in the store."""
        answer: Future[bool] = Future()
        self._questions.put(answer)
        return answer.result()

    def close(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer:
            consumer.close()

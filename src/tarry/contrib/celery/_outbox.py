"""The writes of a running job that wait for its outcome.

Stored together with it, they happen exactly once, and many jobs share one transaction. Only the
writes that follow the task's own code wait. A `delay()` inside a task is stored at once.
"""

from contextvars import ContextVar

from tarry._errors import StoreUnavailable
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import NewJob
from tarry.contrib.celery import _writes
from tarry.contrib.celery._message import TaskMessage
from tarry.contrib.celery._writes import Writes

_MOST_BYTES = 256 << 10  # more would hold up the outcomes of other jobs

_current: ContextVar["Outbox"] = ContextVar("tarry.celery.outbox")


class Outbox:
    """Making one gives it to the running job, which has a context of its own."""

    holds_every_job = False  # for tarry's own jobs, which only send tasks
    holds_callbacks = False  # the task's result goes to this store too
    is_observed = False  # the project's code runs after the result is stored, and may rely on that
    is_ending = False  # Celery is storing the task's success
    may_have_succeeded = True
    task_id: str | None = None
    task_name: str | None = None
    retries = 0

    def __init__(self, engine: Engine, queue: str, message: TaskMessage | None = None) -> None:
        self.engine, self.queue, self.message = engine, queue, message
        self.writes = Writes()
        self.retry: NewJob | None = None
        _current.set(self)

    @staticmethod
    def on(engine: Engine) -> "Outbox | None":
        """The running job's outbox, if that job is in this engine's store."""
        box = _current.get(None)
        if box is None or box.engine is engine:
            return box
        ours, theirs = box.engine.core, engine.core
        return box if (ours.url, ours.namespace) == (theirs.url, theirs.namespace) else None

    def takes(self, message: TaskMessage, job: NewJob, is_callback: bool) -> bool:
        """Hold the job if it may wait for the outcome."""
        headers = message.headers
        is_retry = headers["id"] == self.task_id and headers.get("retries") == self.retries + 1
        if is_retry and not self.retry and (job.task, job.queue) == (self.task_name, self.queue):
            self.retry = job
        elif self.holds_every_job or (is_callback and self.holds_callbacks):
            self.writes.jobs.append(job)
        else:
            return False
        return True

    def flush(self) -> None:
        """Store the writes now. In an outage they stay, and the worker stores them later."""
        retry, self.writes.next_attempt = self.writes.next_attempt, None
        try:
            if not self.writes.is_empty():
                _writes.commit(self.engine, self.writes)
                self.writes = Writes()
        except StoreUnavailable:
            for write in self.writes.results:
                write.guarded = True
        self.writes.next_attempt = retry

    def attachment(self) -> bytes:
        data = _writes.encode(self.writes)
        if len(data) > _MOST_BYTES:
            self.flush()
            data = _writes.encode(self.writes)
        return data

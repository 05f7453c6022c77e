"""How an app uses its broker: producers publish jobs, and each worker runs an intake."""

import logging
import threading
from concurrent.futures import Future
from time import monotonic, time
from typing import Any, TypeVar

import msgspec

from tarry._brokers import driver_for, envelope, open_broker
from tarry._brokers.contract import Broker, check_queue
from tarry._brokers.importer import DEDUP_PERIOD, MessageImporter, keep_for
from tarry._brokers.intake import Intake
from tarry._core.checks import moment
from tarry._errors import JobNotFound
from tarry._forking import reset_after_fork, reset_if_patched
from tarry._jobs.api.call import Call
from tarry._jobs.api.job import Job
from tarry._jobs.features.limits import LimitMetadata
from tarry._jobs.model import payload
from tarry._jobs.model.policy import KEEP_FAILED
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import JobRow

R = TypeVar("R", covariant=True)

log = logging.getLogger("tarry")

# Larger calls go directly to the store. Even in base64, this size fits Kafka's default of 1 MB.
MAX_CALL_BYTES = 512 << 10
# Added to the timeout, so that the driver's own error can arrive first. It says more than ours.
_ERROR_GRACE = 0.25


class PublishedJob(Job[R]):
    """The handle that `enqueue` returns. It answers for the job until a worker has stored it."""

    __slots__ = ("_call", "_sent_at")

    def __init__(self, call: Call[R], job_id: str) -> None:
        super().__init__(call._engine, job_id)
        self._call: Call[R] | None = call
        self._sent_at = time()

    def _row(self, payload: bool = True) -> JobRow:
        call = self._call
        try:
            row = super()._row(payload)
        except JobNotFound:
            if call is None:
                raise
            return call._job(self.id).row(self._sent_at)
        self._call = None  # from now on, a missing job has been pruned
        return row

    def _ensure_stored(self, tx: JobTransaction) -> None:
        if time() - self._sent_at < DEDUP_PERIOD:  # later, it may have run and been pruned
            self._store_early(tx)

    def _load(self, tx: JobTransaction) -> LoadedJob:
        self._store_early(tx)
        return super()._load(tx)

    def _store_early(self, tx: JobTransaction) -> None:
        """Store the job before its message arrives. The message is then dropped as a duplicate."""
        if (call := self._call) and tx.job(self.id) is None:
            job = LoadedJob(call._job(self.id).row(tx.now))
            job.metadata.of(LimitMetadata).keys = []  # computed at the claim, as for any message
            keep_for(KEEP_FAILED, job)  # the message may be at the back of a long queue
            tx.add(job)


class BrokerFeature(Feature):
    def __init__(self, engine: Engine, url: str, importer: MessageImporter) -> None:
        driver_for(url)
        self._engine, self._url, self._importer = engine, url, importer
        self._opened: Broker | None = None
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._opening = threading.Lock()
        self._intakes: dict[str, Intake] = {}

    @property
    def _broker(self) -> Broker:
        reset_if_patched()
        if self._opened is None:
            with self._opening:
                core = self._engine.core
                self._opened = self._opened or open_broker(self._url, core.namespace, core.timeout)
        return self._opened

    def _queues(self) -> list[str]:
        """The queues that tasks name. A broker cannot be asked for a list of its queues."""
        if self._engine.core.test_store:
            return []
        policies = [task.policy for task in self._engine.tasks.values()]
        return sorted({check_queue(policy.queue) for policy in policies if policy.via == "broker"})

    def accepts(self, call: Call[Any]) -> bool:
        queue = call._settings.queue
        served = (call._task and queue == call._task.policy.queue) or queue in self._queues()
        return served and len(call._payload) <= MAX_CALL_BYTES

    def send(self, call: Call[Any], job_id: str) -> Job[Any]:
        deadline = monotonic() + self._broker.timeout + _ERROR_GRACE
        try:
            self._publish(call, job_id, may_block=True).result(deadline - monotonic())
        except TimeoutError:
            raise self._broker.unconfirmed(call._settings.queue) from None
        return PublishedJob(call, job_id)

    async def asend(self, call: Call[Any], job_id: str) -> Job[Any]:
        import asyncio

        reset_if_patched()
        broker = self._opened or await asyncio.to_thread(lambda: self._broker)  # a slow import
        try:
            async with asyncio.timeout(broker.timeout + _ERROR_GRACE):
                await asyncio.wrap_future(self._publish(call, job_id, may_block=False))
        except TimeoutError:
            raise self._broker.unconfirmed(call._settings.queue) from None
        return PublishedJob(call, job_id)

    def _publish(self, call: Call[Any], job_id: str, may_block: bool) -> Future[None]:
        core, place = self._engine.core, call._settings
        message = envelope.Envelope(
            envelope.VERSION, job_id, call._name, priority=place.priority, owner=place.owner
        )
        if core.cipher.active:
            message.sealed = call._payload
        else:
            stored = payload.unpack(core, call._payload)
            message.args = stored.args
            if stored.context:
                message.context = msgspec.Raw(msgspec.json.encode(stored.context))
        expiry = place.expires_at if place.expires_in is None else time() + place.expires_in
        message.expires_at = None if expiry is None else moment(expiry)
        body = envelope.dump(message)
        return self._broker.publish(check_queue(place.queue), job_id, body, may_block)

    def backlog(self) -> dict[str, int]:
        queues = self._queues()
        return self._broker.backlog(queues) if queues else {}

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        served = [queue for queue in self._queues() if queue in (worker.queues or [queue])]
        if not (served and worker.intake):
            return []
        intake = Intake(self._broker, self._engine.core.store, self._importer, served)
        self._intakes[worker.id] = intake
        log.info("Receiving the queues %s from %s", ", ".join(served), self._broker.description)

        def close() -> None:
            del self._intakes[worker.id]
            intake.close()

        return [MaintenanceTask("broker intake", intake.step, close=close)]

    def has_drained(self, worker: WorkerInfo) -> bool:
        intake = self._intakes.get(worker.id)
        return intake is None or intake.has_drained()

    def close(self) -> None:
        if self._opened:
            self._opened.close()

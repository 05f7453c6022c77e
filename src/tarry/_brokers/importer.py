"""Turning messages into stored jobs. A message makes one job, however often it is delivered."""

import contextvars
import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tarry._brokers import envelope
from tarry._brokers.contract import BrokerMessage
from tarry._brokers.envelope import Envelope
from tarry._core.ids import new_id
from tarry._errors import FileGone, InvalidArgument, TooLarge
from tarry._files.file import File
from tarry._jobs.api.call import Call
from tarry._jobs.api.enqueue import add_job
from tarry._jobs.features import file_refs
from tarry._jobs.features.unique import Deduplication
from tarry._jobs.model import payload
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.control import Abort
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.policy import KEEP
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.insert_batcher import insert
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import NewJob

DEDUP_PERIOD = KEEP  # for this long, a second delivery is recognised and dropped
UNREADABLE = "tarry.unreadable_message"

# The record of a message that may leave no job with its id, such as a duplicate of a unique job.
_DEDUP_PREFIX = "received/"
_MAX_TEXT_BYTES = 128 << 10  # even if every byte needs escaping, it fits in the arguments
_PLAIN_METADATA = JobMetadata(min_keep=DEDUP_PERIOD).dump()


class MessageImporter:
    def __init__(self, engine: Engine, save_file: Callable[[bytes, str], File]) -> None:
        self._engine, self._save_file = engine, save_file
        self._unreadable = engine.tasks.define(
            self.unreadable_message, {"name": UNREADABLE}, internal=True
        )

    def store(self, messages: Sequence[BrokerMessage]) -> list[NewJob]:
        """Durably store a job for each message. Returns the jobs, including duplicates."""
        jobs: list[NewJob] = []
        plain: list[NewJob] = []
        for queue, body in messages:
            try:
                message = envelope.load(body)
            except (InvalidArgument, TooLarge):
                jobs.append(self._store_unreadable(queue, body))
                continue
            task = self._engine.tasks.get(message.task)
            jobs.append(job := self._job(queue, message, task))
            if not (task and self._store_with_hooks(job, task, body)):
                plain.append(job)
        if plain:
            insert(self._engine.core.store, plain)
        return jobs

    def _job(self, queue: str, message: Envelope, task: Definition | None) -> NewJob:
        metadata, priority = _PLAIN_METADATA, message.priority
        if message.expires_at or (task and task.has_metadata):
            expiry = message.expires_at.timestamp() if message.expires_at else None
            keep, hidden = (task.keep, task.policy.hidden) if task else (None, [])
            metadata = JobMetadata(expiry, keep=keep, min_keep=DEDUP_PERIOD, hidden=hidden).dump()
        if priority is None:
            priority = task.policy.priority if task else 0
        return NewJob(
            message.id,
            task.name if task else message.task,
            queue,
            priority,
            message.payload(self._engine.core.cipher),
            None if message.owner is None else str(message.owner),
            metadata,
            at=message.run_at.timestamp() if message.run_at else None,
        )

    def _store_with_hooks(self, job: NewJob, task: Definition, body: bytes) -> bool:
        """Store a job that is unique, is debounced or has a file. Returns False for any other job.

        tarry enqueues such jobs directly, but other producers may send them through the broker.
        """
        if not (task.settings(Deduplication) or file_refs.MARKER in body):
            return False
        try:
            call = contextvars.Context().run(self._call, job, task)
        except Exception:  # the job will fail with the same error, and users will see it there
            return False
        try:
            self._store_once(call, job.id, job.id)
        except FileGone:
            return False
        return True

    def _call(self, job: NewJob, task: Definition) -> Call[Any]:
        engine = self._engine
        stored = payload.unpack(engine.core, job.payload)
        engine.core.carried.restore(stored.context or {})  # they are part of unique keys
        expiry = JobMetadata.load(job.metadata).expires_at
        place = CallSettings(job.queue, job.priority, at=job.at, expires_at=expiry, owner=job.owner)
        args = task.signature.normalize(bytes(stored.args))
        call: Call[Any] = Call(engine, task.name, task, args, place)
        call._payload = job.payload
        return call

    def _store_once(self, call: Call[Any], job_id: str, name: str) -> None:
        dedup_key = _DEDUP_PREFIX + name

        def decide(tx: JobTransaction) -> None:
            if tx.job(job_id) is None and tx.record(dedup_key) is None:
                add_job(self._engine, tx, call, job_id, partial(keep_for, DEDUP_PERIOD))
                tx.put(dedup_key, b"", tx.now + DEDUP_PERIOD)

        self._engine.transact(decide, [job_id], [dedup_key])

    def _store_unreadable(self, queue: str, body: bytes) -> NewJob:
        """Make a job that holds an unreadable message. The job fails, and its error says why."""
        task, kept = self._unreadable, self._body_as_arguments(body)
        args = task.signature.encode((queue,), kept)
        call: Call[Any] = Call(self._engine, task.name, task, args, CallSettings(queue))
        job_id, digest = new_id(), hashlib.sha256(body).hexdigest()
        self._store_once(call, job_id, f"{queue}/{digest}")
        return call._job(job_id)

    def _body_as_arguments(self, body: bytes) -> dict[str, Any]:
        text = body[:_MAX_TEXT_BYTES].decode(errors="replace")
        if text.encode() == body:
            return {"text": text}
        try:
            return {"file": self._save_file(body, "message")}
        except TooLarge:
            return {"text": text, "cut_from": len(body)}

    def unreadable_message(
        self, queue: str, text: str = "", file: File | None = None, cut_from: int = 0
    ) -> str:
        """Fail if the message can't be read. If it can, as after an upgrade, store its job."""
        if cut_from:
            raise Abort(
                f"a message in the broker's queue {queue} cannot be read. Only its start is kept, "
                f"since its {cut_from:,} bytes are over max_file_size"
            )
        body = file.open().read() if file else text.encode()
        try:
            envelope.load(body)
        except (InvalidArgument, TooLarge) as error:
            raise Abort(
                f"a message in the broker's queue {queue} cannot be read: {error}"
            ) from None
        return self.store([(queue, body)])[0].id


def keep_for(seconds: float, job: LoadedJob) -> None:
    job.metadata.min_keep = seconds

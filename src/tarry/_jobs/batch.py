"""Batches as users see them: many jobs that are counted together, with callbacks at the end."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from tarry._core.ids import new_id, series
from tarry._errors import InvalidArgument, JobNotFound
from tarry._jobs import lifecycle
from tarry._jobs.calls import Call
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.enqueue import Submission, enter
from tarry._jobs.features.batches import GATE, Tally, record_key, update
from tarry._jobs.job import Job
from tarry._stores.contract import State

_CANCEL_AT_ONCE = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchStatus:
    id: str
    total: int
    succeeded: int
    failed: int
    cancelled: int

    @property
    def pending(self) -> int:
        return self.total - self.succeeded - self.failed - self.cancelled

    @property
    def ended(self) -> bool:
        return not self.pending


class Batch:
    def __init__(self, engine: Engine, batch_id: str) -> None:
        self._engine = engine
        self.id = batch_id

    def _tally(self) -> Tally:
        key = record_key(self.id)
        data = self._engine.core.store.read([key]).get(key)
        if data is None:
            raise JobNotFound(f"no batch has the id {self.id!r}; it may have been pruned")
        return msgspec.json.decode(data, type=Tally)

    def status(self) -> BatchStatus:
        tally = self._tally()
        return BatchStatus(
            id=self.id,
            total=tally.total,
            succeeded=tally.ended.get(State.SUCCEEDED, 0),
            failed=tally.ended.get(State.FAILED, 0),
            cancelled=tally.ended.get(State.CANCELLED, 0),
        )

    async def astatus(self) -> BatchStatus:
        return await self._engine.core.offload(self.status)

    def jobs(self) -> list[Job[Any]]:
        """The members, in the order of their calls."""
        tally = self._tally()
        return [Job(self._engine, job_id) for job_id in series(tally.first, tally.total)]

    async def ajobs(self) -> list[Job[Any]]:
        return await self._engine.core.offload(self.jobs)

    def cancel(self) -> int:
        """Cancel the members that have not ended, and return how many there were."""
        engine, ids = self._engine, [job.id for job in self.jobs()]

        def decide(some: list[str], change: Change) -> int:
            jobs = filter(None, map(change.job, some))
            return sum(lifecycle.cancel(engine, change, job, "with its batch") for job in jobs)

        parts = (ids[i : i + _CANCEL_AT_ONCE] for i in range(0, len(ids), _CANCEL_AT_ONCE))
        return sum(engine.change(partial(decide, p), p, [record_key(self.id)]) for p in parts)

    async def acancel(self) -> int:
        return await self._engine.core.offload(self.cancel)

    def __repr__(self) -> str:
        return f"<Batch {self.id}>"


class BatchSubmission(Submission):
    def __init__(
        self,
        engine: Engine,
        calls: Iterable[Call[Any]],
        then: Call[Any] | None,
        catch: Call[Any] | None,
        always: Call[Any] | None,
        connection: object,
    ) -> None:
        callbacks = {"then": then, "catch": catch, "always": always}
        given = {name: call for name, call in callbacks.items() if call is not None}
        super().__init__(engine, [*given.values(), *calls], connection)
        self.plain = False
        self.batch = Batch(engine, new_id())
        self._callbacks = dict(zip(given, self.ids, strict=False))
        for call in self.calls:
            if call._task and (call._task.policy.unique or call._task.policy.debounce):
                raise InvalidArgument(
                    f"{call._name} is unique or debounced, so a batch could not count its job"
                )
        if any(call._place.after for call in given.values()):
            raise InvalidArgument("a batch's callback comes after the batch, so it takes no after=")

    def decide(self, change: Change) -> list[Job[Any]]:
        batch_id, skip = self.batch.id, len(self._callbacks)
        members = self.ids[skip:]
        tally = Tally(members[0] if members else batch_id, len(members), {}, dict(self._callbacks))
        change.store(record_key(batch_id), tally)

        def callback(job: Entry) -> None:
            job.row.state, job.row.gate, job.notes.callback_of = State.WAITING, GATE, batch_id

        def member(job: Entry) -> None:
            job.notes.batch = batch_id

        for place, (call, job_id) in enumerate(zip(self.calls, self.ids, strict=True)):
            enter(self.engine, change, call, job_id, callback if place < skip else member)
        update(self.engine, change, batch_id, tally)
        return []

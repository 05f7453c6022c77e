"""Jobs that run after other jobs: `after=` and chains.

There is one edge record for each pair of an upstream job and its dependant. When the upstream job
ends, a timer follows its edges. A link of a chain has only one dependant, so its success updates
that job in its own transaction if it can.
"""

from collections.abc import Mapping, Sequence

import msgspec

from tarry._core.paging import key_pages
from tarry._errors import InvalidState, JobNotFound
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.timers import set_timer
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, JobRow, RecordLocked, State

REMEMBERED_DEPENDANTS = 25

_TIMER = "upstream"
_WAIT_QUEUE = "after"
_EDGES_AT_ONCE = 500


class UpstreamMetadata(FeatureMetadata):
    after: list[str] = msgspec.field(default_factory=list)
    # More jobs that it waits for. They are not in `after`, so it does not receive their results.
    order_only: list[str] = msgspec.field(default_factory=list)
    # Those of its upstream jobs that have not succeeded yet.
    awaiting: list[str] = msgspec.field(default_factory=list)
    dependants: int = msgspec.field(name="followers", default=0)  # how many it has ever had
    # The first of them. It is absent if the first release has rewritten the job.
    first_dependant: str | None = None
    # The next few, for operators. Their edges are deleted when they succeed.
    more_dependants: list[str] = msgspec.field(default_factory=list)

    @property
    def ids(self) -> list[str]:
        return list(dict.fromkeys([*self.after, *self.order_only]))


def edges_of(upstream_id: str) -> str:
    """Return the key prefix of the edges from this job to its dependants."""
    return f"edge/{upstream_id}/"


def _has_failed(job: LoadedJob) -> bool:
    """Whether the job has ended without success."""
    return job.row.state in (State.FAILED, State.CANCELLED)


def _upstream_jobs(tx: JobTransaction, job: LoadedJob) -> list[LoadedJob]:
    return list(filter(None, map(tx.job, job.metadata.of(UpstreamMetadata).ids)))


def _first_failed(tx: JobTransaction, job: LoadedJob) -> LoadedJob | None:
    return next(filter(_has_failed, _upstream_jobs(tx, job)), None)


def _delete_left_over_edges(tx: JobTransaction, edges: Sequence[str]) -> None:
    for edge in edges:
        dependant = tx.job(edge.split("/")[2])
        if dependant is None or dependant.row.state is State.SUCCEEDED:
            tx.delete(edge)


class UpstreamJobs(JobFeature):
    wait_reasons: Mapping[str, str] = {_WAIT_QUEUE: "the jobs that it comes after"}
    batched_fields = frozenset(
        {"after", "order_only", "followers", "first_dependant", "more_dependants"}
    )

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        engine.timers.handlers[_TIMER] = self._follow_edges

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        if settings.after:
            metadata.of(UpstreamMetadata).after = list(settings.after)

    def jobs_read(self, metadata: JobMetadata) -> list[str]:
        return metadata.of(UpstreamMetadata).after

    def on_enqueue(self, tx: JobTransaction, job: LoadedJob, task: Definition | None) -> None:
        """The upstream jobs must exist already, so no cycle can form."""
        if not (ids := job.metadata.of(UpstreamMetadata).ids):
            return
        for upstream_id in ids:
            if (upstream := tx.job(upstream_id)) is None:
                raise JobNotFound(
                    f"after: no job has the id {upstream_id!r}; it may have been pruned"
                )
            theirs = upstream.metadata.of(UpstreamMetadata)
            theirs.first_dependant = theirs.first_dependant if theirs.dependants else job.row.id
            if 0 < theirs.dependants < REMEMBERED_DEPENDANTS:
                theirs.more_dependants.append(job.row.id)
            theirs.dependants += 1
            tx.save(upstream)
        self._wait_for_upstream(tx, job)

    def _wait_for_upstream(self, tx: JobTransaction, job: LoadedJob) -> None:
        upstream, own = _upstream_jobs(tx, job), job.metadata.of(UpstreamMetadata)
        for other in upstream:
            tx.put(edges_of(other.row.id) + job.row.id, b"")
        own.awaiting = [
            other.row.id for other in upstream if other.row.state is not State.SUCCEEDED
        ]
        if own.awaiting:
            lifecycle.move(tx, job, State.WAITING, _WAIT_QUEUE)
        if failed := next(filter(_has_failed, upstream), None):
            self._cancel_dependant(tx, job, failed)

    def _cancel_dependant(self, tx: JobTransaction, job: LoadedJob, upstream: LoadedJob) -> None:
        job.metadata.revivable = True
        verb = "failed" if upstream.row.state is State.FAILED else "was cancelled"
        lifecycle.cancel(self._engine, tx, job, f"upstream job {upstream.row.id} {verb}")

    def next_jobs(self, metadata: JobMetadata) -> list[str]:
        own = metadata.of(UpstreamMetadata)
        return [own.first_dependant] if own.first_dependant and own.dependants == 1 else []

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        succeeded = job.row.state is State.SUCCEEDED
        only = next(map(tx.job_if_read, self.next_jobs(job.metadata)), None)
        if succeeded and only and only.row.wait_queue == _WAIT_QUEUE:
            self._update_dependant(tx, only, job)
        elif job.metadata.of(UpstreamMetadata).dependants:
            set_timer(tx, _TIMER, job.row.id)
        if succeeded:
            self.on_delete(tx, job)

    def on_replay(self, tx: JobTransaction, job: LoadedJob, was: JobRow) -> None:
        if job.metadata.of(UpstreamMetadata).dependants:
            set_timer(tx, _TIMER, job.row.id)
        if failed := _first_failed(tx, job):
            raise InvalidState(
                f"job {job.row.id} comes after job {failed.row.id}, which is "
                f"{failed.row.state}: replay that one"
            )
        self._wait_for_upstream(tx, job)

    def pinned(self, jobs: Sequence[LoadedJob]) -> set[str]:
        store = self._engine.core.store
        ids = (job.row.id for job in jobs if job.metadata.of(UpstreamMetadata).dependants)
        edges = [edge.key for i in ids for edge in store.scan(edges_of(i), 1, values=False)]
        dependants = (
            store.get([edge.split("/")[2] for edge in edges], payloads=False) if edges else {}
        )
        needed = {i for i, row in dependants.items() if row.state is not State.SUCCEEDED}
        # The first release does not know `order_only`, so it leaves those edges behind.
        if left_over := [edge for edge in edges if edge.split("/")[2] not in needed]:
            self._engine.transact_each(
                left_over, _delete_left_over_edges, lambda e: e.split("/")[2:]
            )
        return {edge.split("/")[1] for edge in edges}

    def on_delete(self, tx: JobTransaction, job: LoadedJob) -> None:
        for upstream_id in job.metadata.of(UpstreamMetadata).ids:
            tx.delete(edges_of(upstream_id) + job.row.id)

    def repair(self, tx: JobTransaction, job: LoadedJob) -> str | None:
        if job.row.wait_queue != _WAIT_QUEUE:
            return None
        awaiting = job.metadata.of(UpstreamMetadata).awaiting
        # While the first has not ended, the job has a reason to wait. That keeps the check cheap.
        first = next(iter(awaiting), None)
        if first and (upstream := tx.job(first)) and upstream.row.state not in FINAL:
            return None
        for upstream_id in list(awaiting):
            if upstream := tx.job(upstream_id):
                self._update_dependant(tx, job, upstream)
            else:
                reason = f"upstream job {upstream_id} no longer exists"
                lifecycle.cancel(self._engine, tx, job, reason)
        if first is None:
            lifecycle.end_wait(tx, job)
        return f"still waited for job {first}, which had ended"

    def _follow_edges(self, upstream_ids: list[str]) -> None:
        edges: list[list[str]] = []
        locked = False
        for keys in key_pages(self._engine.core.store, map(edges_of, upstream_ids)):
            edges += (key.split("/")[1:] for key in keys)
            if len(edges) >= _EDGES_AT_ONCE:
                locked |= self._update_dependants(edges)
                edges = []
        if self._update_dependants(edges) or locked:
            raise RecordLocked("another transaction holds a job or one of its dependants")

    def _update_dependants(self, edges: list[list[str]]) -> bool:
        """Return whether any edge was left out because one of its jobs is locked."""

        def decide(tx: JobTransaction, some: Sequence[list[str]]) -> None:
            for upstream_id, job_id in some:
                if (upstream := tx.job(upstream_id)) and (job := tx.job(job_id)):
                    self._update_dependant(tx, job, upstream)

        applied = self._engine.transact_each(edges, decide, jobs=lambda edge: edge, payloads=False)
        return bool(applied.locked)

    def _update_dependant(self, tx: JobTransaction, job: LoadedJob, upstream: LoadedJob) -> None:
        if job.needs_newer_release and (job.row.state in FINAL or _has_failed(upstream)):
            return  # a worker of that release finds it when it checks the waiting jobs
        awaiting = job.metadata.of(UpstreamMetadata).awaiting
        if job.row.state in FINAL:
            if job.metadata.revivable and not _has_failed(upstream) and not _first_failed(tx, job):
                lifecycle.replay(self._engine, tx, job)
        elif job.row.wait_queue == _WAIT_QUEUE and upstream.row.id in awaiting:
            if _has_failed(upstream):
                self._cancel_dependant(tx, job, upstream)
            elif upstream.row.state is State.SUCCEEDED:
                awaiting.remove(upstream.row.id)
                tx.save(job)
                if not awaiting:
                    lifecycle.end_wait(tx, job)

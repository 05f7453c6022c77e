"""Jobs that run after others. An edge record from each upstream job names each dependant."""

from collections.abc import Sequence

from tarry._core.paging import record_pages
from tarry._errors import InvalidState, JobNotFound
from tarry._jobs import lifecycle
from tarry._jobs.change import Change, Entry
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Feature
from tarry._jobs.timers import set_timer
from tarry._stores.contract import FINAL, JobRow, RecordLocked, State

TIMER = "upstream"
_GATE = "after"


def _edges(upstream: str) -> str:
    return f"edge/{upstream}/"


def follow(engine: Engine, change: Change, job: Entry) -> None:
    """Tie a new job to its upstream jobs. They must exist already, so no cycle can form."""
    for upstream_id in dict.fromkeys(job.notes.after):
        upstream = change.job(upstream_id)
        if upstream is None:
            raise JobNotFound(f"after: no job has the id {upstream_id!r}; it may have been pruned")
        upstream.notes.followers += 1
        change.save(upstream)
    _line_up(engine, change, job)


def _line_up(engine: Engine, change: Change, job: Entry) -> None:
    upstream = list(filter(None, map(change.job, dict.fromkeys(job.notes.after))))
    for other in upstream:
        change.tx.put(_edges(other.row.id) + job.row.id, b"")
    job.notes.awaiting = [u.row.id for u in upstream if u.row.state is not State.SUCCEEDED]
    if job.notes.awaiting:
        lifecycle.move(change, job, State.WAITING, _GATE)
    if broken := next(filter(_is_broken, upstream), None):
        _block(engine, change, job, broken)


def _is_broken(job: Entry) -> bool:
    return job.row.state in (State.FAILED, State.CANCELLED)


def _block(engine: Engine, change: Change, job: Entry, upstream: Entry) -> None:
    job.notes.blocked = True
    verb = "failed" if upstream.row.state is State.FAILED else "was cancelled"
    lifecycle.cancel(engine, change, job, f"upstream job {upstream.row.id} {verb}")


def _first_broken(change: Change, job: Entry) -> Entry | None:
    return next(filter(_is_broken, [u for u in map(change.job, job.notes.after) if u]), None)


class Dependencies(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.timers.handlers[TIMER] = self._tell_dependants

    def ended(self, change: Change, job: Entry) -> None:
        if job.notes.followers:
            set_timer(change, TIMER, job.row.id)
        if job.row.state is State.SUCCEEDED:
            self.pruning(change, job)

    def replayed(self, change: Change, job: Entry, was: JobRow) -> None:
        if job.notes.followers:
            set_timer(change, TIMER, job.row.id)
        if broken := _first_broken(change, job):
            raise InvalidState(
                f"job {job.row.id} comes after job {broken.row.id}, which is "
                f"{broken.row.state}: replay that one"
            )
        _line_up(self._engine, change, job)

    def pinned(self, jobs: Sequence[Entry]) -> set[str]:
        store = self._engine.core.store
        followed = (job.row.id for job in jobs if job.notes.followers)
        return {job_id for job_id in followed if store.scan(_edges(job_id), 1, values=False)}

    def pruning(self, change: Change, job: Entry) -> None:
        for upstream_id in job.notes.after:
            change.tx.delete(_edges(upstream_id) + job.row.id)

    def repair(self, change: Change, job: Entry) -> str | None:
        if job.row.gate != _GATE:
            return None
        # While the first has not ended, the job has a reason to wait. That keeps the check cheap.
        first = next(iter(job.notes.awaiting), None)
        if first and (upstream := change.job(first)) and upstream.row.state not in FINAL:
            return None
        for upstream_id in list(job.notes.awaiting):
            if upstream := change.job(upstream_id):
                self._react(change, job, upstream)
            else:
                reason = f"upstream job {upstream_id} no longer exists"
                lifecycle.cancel(self._engine, change, job, reason)
        if first is None:
            lifecycle.unblock(change, job)
        return f"still waited for job {first}, which had ended"

    def _tell_dependants(self, upstream_ids: list[str]) -> None:
        edges: list[list[str]] = []
        locked = False
        for upstream_id in upstream_ids:
            for page in record_pages(self._engine.core.store, _edges(upstream_id), values=False):
                edges += (record.key.split("/")[1:] for record in page)
                if len(edges) >= 500:
                    locked |= self._tell(edges)
                    edges = []
        if self._tell(edges) or locked:
            raise RecordLocked("another transaction holds a job or one of its dependants")

    def _tell(self, edges: list[list[str]]) -> bool:
        """Return whether any edge was left out because one of its jobs is locked."""

        def decide(change: Change, some: Sequence[list[str]]) -> None:
            for upstream_id, job_id in some:
                if (upstream := change.job(upstream_id)) and (job := change.job(job_id)):
                    self._react(change, job, upstream)

        return bool(self._engine.change_each(edges, decide, jobs=lambda edge: edge).locked)

    def _react(self, change: Change, job: Entry, upstream: Entry) -> None:
        if job.needs_newer_release and (job.row.state in FINAL or _is_broken(upstream)):
            return  # a worker of that release finds it when it checks the waiting jobs
        if job.row.state in FINAL:
            if job.notes.blocked and not _is_broken(upstream) and not _first_broken(change, job):
                lifecycle.replay(self._engine, change, job)
        elif job.row.gate == _GATE and upstream.row.id in job.notes.awaiting:
            if _is_broken(upstream):
                _block(self._engine, change, job, upstream)
            elif upstream.row.state is State.SUCCEEDED:
                job.notes.awaiting.remove(upstream.row.id)
                change.save(job)
                if not job.notes.awaiting:
                    lifecycle.unblock(change, job)

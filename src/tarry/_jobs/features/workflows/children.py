"""The jobs that `call` and `gather` enqueue, and counting them as they end."""

from collections.abc import Sequence

import msgspec
from msgspec import field

from tarry._errors import InvalidArgument
from tarry._jobs.features.ordered import OrderMetadata, held_keys
from tarry._jobs.features.workflows import log, waiting
from tarry._jobs.features.workflows.waiting import ChildCounter
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.model.requests import ChildCall
from tarry._jobs.model.steps import Children, ChildResult, StepEntry
from tarry._jobs.state import adding, lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import problem_of
from tarry._jobs.state.timers import set_timer
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, JobRow, State

StepRef = tuple[str, int]  # a job's id, and the number of one of its steps


class ChildMetadata(FeatureMetadata):
    parent: StepRef | None = None  # the step that enqueued it
    awaited_by: list[StepRef] = field(default_factory=list)  # steps whose call was its duplicate
    undoes: StepRef | None = None

    @property
    def counted_by(self) -> list[StepRef]:
        return [self.parent, *self.awaited_by] if self.parent else self.awaited_by


def start(
    engine: Engine,
    tx: JobTransaction,
    parent: LoadedJob,
    number: int,
    entry: StepEntry,
    calls: Sequence[ChildCall],
) -> None:
    """Enqueue the children of a step, and note them in its entry."""
    step, counter = (parent.row.id, number), ChildCounter()
    above = held_keys(parent.metadata)
    entry.children = Children(calls[0].job.id, len(calls), {})
    for place, call in enumerate(calls):
        job, task = LoadedJob(call.job.row(tx.now)), engine.tasks.get(call.job.task)
        job.row.owner = job.row.owner or parent.row.owner
        job.row.min_format = max(job.row.min_format, 2)
        job.metadata.of(OrderMetadata).above = above
        job.metadata.of(ChildMetadata).parent = step
        settings = CallSettings(timed=call.timed)
        if (duplicate := adding.find_duplicate(engine, tx, job, task, settings)) is None:
            counter.left += 1
            tx.save_record(log.counter_key(*step), counter)  # a hook may end the job at once
            adding.add(engine, tx, job, task)
            if job.metadata.of(OrderMetadata).key in above:
                raise InvalidArgument(
                    f"step {entry.name!r}: the child has the order key of this job or of one of "
                    "its parents, so each would wait for the other"
                )
        elif duplicate == parent.row.id:
            raise InvalidArgument(
                f"step {entry.name!r}: the call is a duplicate of this job, which would wait for "
                "itself"
            )
        else:
            entry.children.duplicates[place] = duplicate
            entry.undo = None  # the work belongs to whoever enqueued that job
            _await_duplicate(tx, tx.job(duplicate), step, counter)
    tx.save_record(log.counter_key(*step), counter)
    own = log.mark(tx, parent)
    own.has_children = True
    own.open.append(number)


def _await_duplicate(
    tx: JobTransaction, job: LoadedJob | None, step: StepRef, counter: ChildCounter
) -> None:
    if job is None:
        counter.failed += 1
        return
    job.metadata.of(ChildMetadata).awaited_by.append(step)
    job.row.min_format = max(job.row.min_format, 2)
    tx.save(job)
    if job.row.state in FINAL and not job.metadata.hooks_deferred:
        counter.failed += job.row.state is not State.SUCCEEDED
    else:
        counter.left, counter.duplicates_left = counter.left + 1, counter.duplicates_left + 1


def count(tx: JobTransaction, job: LoadedJob, state: State, change: int) -> None:
    """Count a child as ended in this state. A `change` of -1 takes that back, for a replay."""
    own, has_failed = job.metadata.of(ChildMetadata), state is not State.SUCCEEDED
    for place, step in enumerate(own.counted_by):
        if (counter := tx.load_record(log.counter_key(*step), ChildCounter)) is None:
            continue  # the step has been forgotten
        counter.left -= change
        counter.duplicates_left -= change * (place > 0 or own.parent is None)
        counter.failed += change * has_failed
        tx.save_record(log.counter_key(*step), counter)
        is_first_failure = has_failed and counter.failed == 1
        if change > 0 and (counter.left <= counter.duplicates_left or is_first_failure):
            _tell_parent(tx, *step)


def count_unwinding(tx: JobTransaction, job: LoadedJob, change: int) -> None:
    """A child has begun to unwind, or has finished that. Its parent's undos come after its own."""
    step = job.metadata.of(ChildMetadata).parent
    if step and (counter := tx.load_record(log.counter_key(*step), ChildCounter)):
        counter.unwinding += change
        tx.save_record(log.counter_key(*step), counter)
        if counter.unwinding <= 0:
            set_timer(tx, log.TIMER, step[0])


def _tell_parent(tx: JobTransaction, parent_id: str, number: int) -> None:
    parent = tx.job_if_read(parent_id)
    if parent and parent.row.wait_queue == waiting.WAIT_QUEUE:
        waiting.resume_if_over(tx, parent, number)
    # One that is about to run reads the counter before it is suspended again.
    elif parent is None or parent.row.state not in (State.READY, State.RUNNING):
        set_timer(tx, log.TIMER, parent_id)


def replay_failed(engine: Engine, tx: JobTransaction, children: Children) -> None:
    for job in [job for job in map(tx.job, dict.fromkeys(children.ids())) if job]:
        if job.row.state in (State.FAILED, State.CANCELLED):
            lifecycle.replay(engine, tx, job)


def result_of(job_id: str, row: JobRow | None) -> ChildResult:
    if row is None:
        return ChildResult("", State.FAILED, None, f"job {job_id} no longer exists")
    return ChildResult(row.task, row.state, row.result, problem_of(row))


def pinned(engine: Engine, jobs: Sequence[LoadedJob]) -> set[str]:
    keys = {
        job.row.id: [log.counter_key(*step) for step in steps]
        for job in jobs
        if (steps := job.metadata.of(ChildMetadata).counted_by)
    }
    stored = engine.core.store.read({key for some in keys.values() for key in some}) if keys else {}
    return {job_id for job_id, some in keys.items() if not stored.keys().isdisjoint(some)}


def repair_counter(
    tx: JobTransaction, job_id: str, number: int, unfinished: str | None
) -> str | None:
    """Correct a counter whose children have all ended. Else return the id of one that has not.

    `unfinished` is such an id from the last check. While it holds, no other child is read.
    """
    if unfinished and (child := tx.job(unfinished)) and child.row.state not in FINAL:
        return unfinished
    entry = log.load(tx, job_id, number)
    if entry is None or entry.children is None or tx.missed_jobs & {unfinished}:
        return unfinished
    ids = entry.children.ids()
    for some in (ids[-1:], ids):  # the last one tends to end last
        jobs = [tx.job(child_id) for child_id in some]
        if not tx.missed_jobs.isdisjoint(some):
            return unfinished
        for child in filter(None, jobs):
            if child.row.state not in FINAL or child.metadata.hooks_deferred:
                return child.row.id
            if child.row.state is not State.SUCCEEDED and tx.record(
                log.unwinding_key(child.row.id)
            ):
                return child.row.id
    failed = sum(child is None or child.row.state is not State.SUCCEEDED for child in jobs)
    tx.save_record(log.counter_key(job_id, number), ChildCounter(failed=failed))
    return None


def records_read(metadata: JobMetadata) -> list[str]:
    own = metadata.of(ChildMetadata)
    undone = [log.entry_key(*own.undoes)] if own.undoes else []
    return undone + [log.counter_key(*step) for step in own.counted_by]


decode_counter = msgspec.json.Decoder(ChildCounter).decode

"""What a replay and a restart do to a job's steps."""

from tarry._errors import InvalidArgument, InvalidState
from tarry._jobs.features import file_refs
from tarry._jobs.features.workflows import log, signals, undo, waiting
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.model.steps import StepEntry
from tarry._jobs.state import actions, lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, State


def replay_from(engine: Engine, tx: JobTransaction, job: LoadedJob, step: str | None) -> bool:
    """`actions.replay`, which first undoes and forgets this step and the later ones."""
    if step is not None and job.row.state in FINAL:
        own = job.metadata.of(WorkflowMetadata)
        entries = log.entries(job.row.id, own, tx.record)
        own.replay_from = next((n for n, entry in entries.items() if entry.name == step), None)
        if own.replay_from is None:
            names = ", ".join(repr(entry.name) for entry in list(entries.values())[:20])
            raise InvalidArgument(
                f"job {job.row.id} has no step {step!r}. It has {names or 'none'}"
            )
        earlier = {entry.name: entry for n, entry in entries.items() if n < own.replay_from}
        if any(name in earlier and earlier[name].value is None for name in own.listed):
            raise InvalidState(
                f"an older release of tarry has deleted the values of job {job.row.id}'s steps, "
                "so it can only be replayed from the start"
            )
    return actions.replay(engine, tx, job)


def on_replay(tx: JobTransaction, job: LoadedJob, was: State) -> None:
    job_id, own = job.row.id, job.metadata.of(WorkflowMetadata)
    start, own.replay_from = own.replay_from, None
    numbers = range(own.first, own.end) if own.has_undo else [*own.open, *own.uncaught]
    entries = {number: entry for number in numbers if (entry := log.load(tx, job_id, number))}
    undos = {number: entry.undo for number, entry in entries.items() if entry.undo}
    is_unwinding = own.is_marked and undo.load(tx, job_id) is not None
    if is_unwinding or any(one.state is State.READY for one in undos.values()):
        raise InvalidState(
            f"job {job_id} is still cancelling its children or undoing its steps: "
            "replay it when they have ended"
        )
    if was is State.SUCCEEDED and start is None:
        log.forget_all(tx, job)
        signals.drop_pending(tx, job)
        return
    starts = [number for number, one in undos.items() if one.state is State.SUCCEEDED]
    earliest = min([*starts, *([] if start is None else [start])], default=own.end)
    for number, entry in entries.items():
        if number < earliest:
            _reopen(tx, job, number, entry, was)
    own.uncaught = []
    later_undos = [one for number, one in undos.items() if number >= earliest]
    needs_undo = any(one.state is None for one in later_undos)
    if start is not None and (needs_undo or any(number >= earliest for number in own.open)):
        if job.row.state is not State.READY:
            raise InvalidState(f"job {job_id} comes after a job that has to succeed first")
        undo.begin(tx, job, earliest)
        lifecycle.move(tx, job, State.WAITING, undo.WAIT_QUEUE)
    elif earliest < own.end:
        log.forget_from(tx, job, earliest)


def _reopen(tx: JobTransaction, job: LoadedJob, number: int, entry: StepEntry, was: State) -> None:
    """Give a step that is kept, and that stopped the job, another chance."""
    own = job.metadata.of(WorkflowMetadata)
    is_uncaught = number in own.uncaught
    if is_uncaught and entry.kind == "receive":
        log.delete(tx, job.row.id, own, [number])
        return
    if entry.undo and entry.undo.state is not None:  # its undo failed, so the step still stands
        entry.undo.state, entry.undo.job.id = None, ""
    if entry.children and (is_uncaught or not entry.is_final) and was is not State.SUCCEEDED:
        entry.state, entry.error, entry.results, entry.finished_at = State.WAITING, None, None, 0
        entry.replays_children, entry.value = True, None
    elif is_uncaught:
        entry.error_class, entry.failures = None, 0
    log.save(tx, job.row.id, number, entry)


def restart(
    engine: Engine, tx: JobTransaction, job: LoadedJob, call: bytes, files: list[str]
) -> None:
    """Start a running job again with a new payload and no steps. It keeps its mailbox."""
    if not job.metadata.reason:  # else it is being cancelled, and its steps need their undos
        file_refs.attach(tx, job, files)
        log.forget_all(tx, job)
        if not job.metadata.of(WorkflowMetadata).mailbox:  # a signal may refer to any of them
            file_refs.detach_others(tx, job, files)
        job.row.payload, job.row.attempt, job.metadata.progress = call, 1, None
    waiting.suspend(engine, tx, job, [])

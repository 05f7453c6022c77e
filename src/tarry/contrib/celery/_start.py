"""Without `acks_late`, a task that has started must not run again.

This stores the mark of `on_crash="fail"`, from the task's own process and just before its code.
That takes one request. The supervisor would need several, and could not send jobs ahead.
"""

from tarry._errors import StoreUnavailable
from tarry._jobs.api.run import Run
from tarry._jobs.features.at_most_once import StartMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import Checkpoint


def mark_started(run: Run) -> bytes | None:
    """Return the job's new metadata, as far as it is known. None if the task may not start."""
    job, token, engine = run._job, run._token, run._engine
    metadata = JobMetadata.load(job.metadata)
    metadata.of(StartMetadata).started_under = token

    def decide(tx: JobTransaction) -> bool:
        loaded = tx.job(job.id)
        if loaded is None or not loaded.held_by(token) or loaded.metadata.reason:
            return False
        loaded.metadata.of(StartMetadata).started_under = token
        tx.save(loaded)
        return True

    try:
        mark = Checkpoint(job.id, token, job.metadata, metadata.dump(), {})
        stored = bool(engine.core.store.checkpoint([mark]))  # a refusal proves nothing
        return (
            mark.metadata if stored or engine.transact(decide, [job.id], payloads=False) else None
        )
    except StoreUnavailable:
        return None

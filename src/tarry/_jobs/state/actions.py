"""What a user can ask of a job. Each returns whether it changed the job, or raises."""

from tarry._errors import InvalidState
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL


def check_release(job: LoadedJob) -> None:
    if job.needs_newer_release:
        raise InvalidState(f"job {job.row.id} needs a newer release of tarry: use that one")


def cancel(engine: Engine, tx: JobTransaction, job: LoadedJob, kill: bool = False) -> bool:
    check_release(job)
    return lifecycle.cancel(engine, tx, job, "on request", kill=kill)


def replay(engine: Engine, tx: JobTransaction, job: LoadedJob) -> bool:
    check_release(job)
    if job.row.state not in FINAL:
        raise InvalidState(f"job {job.row.id} is {job.row.state}, so it cannot be replayed")
    lifecycle.replay(engine, tx, job)
    return True


def run_now(tx: JobTransaction, job: LoadedJob) -> bool:
    check_release(job)
    lifecycle.run_now(tx, job)
    return True

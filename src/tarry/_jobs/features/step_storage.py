"""Storing and reading steps, for any number of jobs at once."""

from collections.abc import Sequence
from typing import NamedTuple

from tarry._errors import FileGone, LeaseLost, TarryError
from tarry._jobs.features import file_refs
from tarry._jobs.features.steps import StepMetadata, record_key
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.requests import Answer, ReadSteps, Request, SaveStep
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Checkpoint, Claimed

_SMALL_ROW = 4096  # bytes; one page, which is written whole in any case


class Save(NamedTuple):
    step: SaveStep
    job: Claimed | None  # if its worker still holds it. Its `metadata` is kept up to date.


def lost(job_id: str) -> LeaseLost:
    return LeaseLost(f"this run no longer owns job {job_id}")


def read(engine: Engine, requests: Sequence[ReadSteps]) -> list[dict[str, bytes]]:
    keys = [{name: record_key(asked.id, name) for name in asked.names} for asked in requests]
    found = engine.core.store.read([key for some in keys for key in some.values()])
    return [{name: found[key] for name, key in some.items() if key in found} for some in keys]


def checkpoint(engine: Engine, saves: Sequence[Save]) -> list[bool]:
    """Store steps in one request, without reading their jobs. Return whether each was stored.

    The others need `transact`: their values refer to files, or something else changed the job.
    """
    store = engine.core.store
    by_job: dict[str, tuple[Claimed, list[SaveStep]]] = {}
    included = []
    for step, job in saves:
        included.append(False)
        if job and not step.files:
            first, steps = by_job.setdefault(step.id, (job, []))
            if first is job:  # else one of them is from an earlier claim
                steps.append(step)
                included[-1] = True
    checkpoints = [_checkpoint(job, steps, store.rewrites_rows) for job, steps in by_job.values()]
    changed = store.checkpoint(checkpoints) if checkpoints else set()
    for stored in checkpoints:
        if stored.id in changed:
            by_job[stored.id][0].metadata = stored.metadata
    return [sent and save.step.id in changed for save, sent in zip(saves, included, strict=True)]


def _checkpoint(job: Claimed, steps: list[SaveStep], pad: bool) -> Checkpoint:
    expected = job.metadata
    metadata = JobMetadata.load(expected)
    for step in steps:
        metadata.of(StepMetadata).add(step.name)
    new = metadata.dump()
    if pad and (size := len(job.payload) + len(new)) > _SMALL_ROW:
        # Spaces after the JSON keep the row's size, so that only the changed pages are written.
        # Their number grows with the row, so the cost of all rewrites is linear in the steps.
        new = new.ljust(len(expected) if len(new) <= len(expected) else len(new) + size // 16)
    records = {record_key(job.id, step.name): step.value for step in steps}
    return Checkpoint(job.id, steps[0].token, expected, new, records)


def transact(engine: Engine, saves: Sequence[Save], wait: bool) -> list[TarryError | None]:
    """Store steps by a general transaction, which is safe to repeat. Return each one's error."""
    results = engine.transact(
        lambda tx: [_save(tx, save.step) for save in saves],
        [save.step.id for save in saves],
        [file_refs.record_key(file_id) for save in saves for file_id in save.step.files],
        wait=wait,
        payloads=False,
    )
    for save, result in zip(saves, results, strict=True):
        if save.job and isinstance(result, LoadedJob):
            save.job.metadata = result.row.metadata
    return [None if isinstance(result, LoadedJob) else result for result in results]


def _save(tx: JobTransaction, step: SaveStep) -> LoadedJob | TarryError:
    job = tx.job(step.id)
    if job is None or not job.held_by(step.token):
        return lost(step.id)
    try:
        file_refs.attach(tx, job, step.files)
    except FileGone as error:
        return error
    job.metadata.of(StepMetadata).add(step.name)
    tx.put(record_key(step.id, step.name), step.value)
    tx.save(job)
    return job


class DirectLink:
    """For a run that has no supervisor to ask."""

    def __init__(self, engine: Engine, job: Claimed | None) -> None:
        self._engine, self._job = engine, job

    def ask(self, request: Request) -> Answer:
        if isinstance(request, ReadSteps):
            return read(self._engine, [request])[0]
        for error in transact(self._engine, [Save(request, self._job)], wait=True):
            if error:
                raise error
        return None

    async def aask(self, request: Request) -> Answer:
        return await self._engine.core.offload(self.ask, request)

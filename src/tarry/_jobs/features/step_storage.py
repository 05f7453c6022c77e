"""Storing and reading steps, for any number of jobs at once."""

from collections.abc import Sequence
from typing import NamedTuple

from tarry._errors import FileGone, LeaseLost, TarryError
from tarry._jobs.features import file_refs
from tarry._jobs.features.steps import StepMetadata, record_key
from tarry._jobs.model.requests import Answer, ReadSteps, Request, SaveStep
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Claimed


class Save(NamedTuple):
    step: SaveStep
    job: Claimed | None  # if its worker still holds it. Its `metadata` is kept up to date.


def lost(job_id: str) -> LeaseLost:
    return LeaseLost(f"this run no longer owns job {job_id}")


def read(engine: Engine, requests: Sequence[ReadSteps]) -> list[dict[str, bytes]]:
    keys = [{name: record_key(asked.id, name) for name in asked.names} for asked in requests]
    found = engine.core.store.read([key for some in keys for key in some.values()])
    return [{name: found[key] for name, key in some.items() if key in found} for some in keys]


def transact(engine: Engine, saves: Sequence[Save], wait: bool) -> list[TarryError | None]:
    """Store steps by a general transaction, which is safe to repeat. Return each one's error."""
    results = engine.transact(
        lambda tx: [_save(tx, save.step) for save in saves],
        [save.step.id for save in saves],
        [file_refs.record_key(file_id) for save in saves for file_id in save.step.files],
        wait=wait,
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

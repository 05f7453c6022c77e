"""Adding a job to a transaction, so that the features see it."""

from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.transaction import JobTransaction, LoadedJob


def find_duplicate(
    engine: Engine,
    tx: JobTransaction,
    job: LoadedJob,
    task: Definition | None,
    settings: CallSettings,
) -> str | None:
    """Return the id of a stored job that stands for this new one, which must then be dropped."""
    for feature in engine.features_with(Feature.find_duplicate):
        if duplicate := feature.find_duplicate(tx, job, task, settings):
            return duplicate
    return None


def add(engine: Engine, tx: JobTransaction, job: LoadedJob, task: Definition | None) -> None:
    tx.add(job)
    for feature in engine.features_with(Feature.on_enqueue):
        feature.on_enqueue(tx, job, task)

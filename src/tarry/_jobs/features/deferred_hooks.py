"""For a job that ends in a user's transaction, the hooks run after that transaction commits.

Running them inside it would lock a batch's or a limit's record until the user commits.
"""

from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.timers import set_timer
from tarry._jobs.state.transaction import JobTransaction, LoadedJob

_TIMER = "completed"


def defer(tx: JobTransaction, job: LoadedJob) -> None:
    if job.metadata.needs_hooks:
        job.metadata.hooks_deferred = True
        set_timer(tx, _TIMER, job.row.id, at=tx.now)


class DeferredHooks(JobFeature):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        engine.timers.handlers[_TIMER] = self._run

    def _run(self, ids: list[str]) -> None:
        def decide(tx: JobTransaction) -> None:
            for job in filter(None, map(tx.job, ids)):
                lifecycle.run_deferred_hooks(self._engine, tx, job)

        self._engine.transact(decide, ids, wait=False)

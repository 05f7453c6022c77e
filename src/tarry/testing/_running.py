"""Running jobs in the test's own thread, through the same steps as a worker."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from tarry._app import App
from tarry._core.ids import new_id
from tarry._core.paging import job_pages
from tarry._errors import InvalidState
from tarry._jobs.api.run import Run
from tarry._jobs.model.metadata import ProgressReport
from tarry._jobs.runtime import complete
from tarry._jobs.runtime.admission import admit
from tarry._jobs.runtime.execute import aexecute, execute
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.pruning import prune
from tarry._jobs.state.queues import PAUSED
from tarry._jobs.state.status import JobStatus, status_of
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import Claimed, JobFilter, State, Store

T = TypeVar("T")

_WORKER = WorkerInfo("test", (), 12.0, cron=False, intake=False)
_duties: WeakKeyDictionary[Store, dict[bool, list[MaintenanceTask]]] = WeakKeyDictionary()
_started: WeakSet[Engine] = WeakSet()


def drain(
    app: App, *, retry_now: bool = False, cron: bool = False, limit: int = 100_000
) -> list[JobStatus]:
    """Run jobs, one at a time, until none is ready. Return their status after each attempt.

    With `retry_now`, a failed attempt is retried without its backoff. With `cron`, schedules that
    are due fire first. Timeouts of sync tasks and `isolate` have no effect here.
    """
    engine, store = app._engine, app._core.store
    _start_once(engine)
    maintenance_tasks = _duties.setdefault(store, {})
    if cron not in maintenance_tasks:
        info = _WORKER._replace(cron=cron)
        maintenance_tasks[cron] = [
            task for feature in engine.features for task in feature.maintenance_tasks(info)
        ]
    while engine.inline is None and prune(engine):  # inline, a result must outlast its enqueue
        pass
    if retry_now and engine.inline is None:
        _skip_backoffs(engine)
    ran: list[JobStatus] = []
    while True:
        _fire_timers(engine)
        for task in maintenance_tasks[cron]:
            task.step()
        _fire_timers(engine)
        claimed_any = False
        for queue in sorted(store.poll().ready):
            while claimed := store.claim(queue, 1, token := f"test/{new_id()}", PAUSED + queue):
                claimed_any, claimed[0].queue = True, queue
                admitted = admit(engine, claimed, token)
                for job in admitted.shared + admitted.isolated:
                    ran += _run(engine, job, token, retry_now)
                if len(ran) > limit:
                    raise InvalidState(f"drain() ran {limit:,} jobs and more keep coming")
        if not claimed_any:
            return ran


def _fire_timers(engine: Engine) -> None:
    while not engine.timers.run_due():
        pass


def _skip_backoffs(engine: Engine) -> None:
    """Make ready the retries that an earlier drain left."""
    pages = job_pages(engine.core.store, JobFilter(State.SCHEDULED))
    ids = [row.id for page in pages for row in page if row.attempt]

    def decide(tx: JobTransaction) -> None:
        for job in filter(None, map(tx.job, ids)):
            if job.row.state is State.SCHEDULED:
                job.row.due = tx.now
                lifecycle.make_ready(tx, job)

    engine.transact(decide, ids)


def _run(engine: Engine, job: Claimed, token: str, retry_now: bool) -> list[JobStatus]:
    reached: dict[tuple[str, str], ProgressReport] = {}
    run = Run(engine, job, token, lambda _, progress: reached.update({(job.id, token): progress}))
    outcome = (
        _wait_for(lambda: aexecute(run)) if run._task.is_async else Context().run(execute, run)
    )
    if reached:
        complete.record_progress(engine, reached)
    if isinstance(outcome, Outcome):
        if retry_now and outcome.delay and outcome.kind is not OutcomeKind.RELEASED:
            outcome.delay = 0
        complete.record(engine, [outcome])
    elif refused := complete.finish(engine, [outcome]):
        complete.record(engine, refused)
    return [status_of(engine, row) for row in engine.core.store.get([job.id]).values()]


def _wait_for(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    # On a thread of its own, because the test may have a loop running already.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(Context().run, lambda: asyncio.run(start())).result()


def _start_once(engine: Engine) -> None:
    if engine not in _started:
        _started.add(engine)
        for hook in engine.on_start:
            _wait_for(hook) if inspect.iscoroutinefunction(hook) else hook()


@contextmanager
def inline(app: App) -> Iterator[None]:
    """Run each job, with its retries, before its `enqueue` returns. Delayed jobs still wait."""
    engine = app._engine
    before, engine.inline = engine.inline, lambda: drain(app, retry_now=True)
    try:
        yield
    finally:
        engine.inline = before

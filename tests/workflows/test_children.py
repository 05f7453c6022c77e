"""`call` and `gather`."""

from datetime import date

import pytest

import tarry
from tarry._jobs.state.repair import Repairer
from tarry.testing import drain
from tests.support.jobs import totals
from tests.support.waiting import until
from tests.workflows.support import last_error, timeline

pytestmark = pytest.mark.logic


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def ship(task, log, broken):
    @task
    def ship(parcel: int) -> date:
        log.append(parcel)
        if parcel in broken:
            raise OSError(f"parcel {parcel} is lost")
        return date(2027, 1, parcel)

    return ship


@pytest.mark.integration
def test_one_slot_runs_any_depth_and_each_parent_resumes_once(app, task, log):
    @task(concurrency=1)
    def tree(depth: int) -> int:
        log.append(depth)
        if not depth:
            return 1
        return sum(tarry.current().gather("below", [tree.prepare(depth - 1)] * 2))

    job = tree.using(owner="ann").enqueue(3)
    with app.worker(threads=1):
        assert job.result(60) == 8
    assert [log.count(depth) for depth in range(4)] == [8, 8, 4, 2]
    assert len(list(app.jobs(owner="ann"))) == 15
    (step,) = job.steps()
    assert (step.kind, step.value, len(step.job_ids)) == ("gather", [4, 4], 2)


def test_results_have_their_types_and_the_order_of_the_calls(app, task, ship, log):
    @task
    def order() -> None:
        run = tarry.current()
        calls = (ship.using(priority=n).prepare(n) for n in (1, 2, 3))
        results = (
            run.gather("ship", calls),
            run.gather("none", []),
            run.call("last", ship.prepare(4)),
        )
        log.append(results)

    order.enqueue()
    drain(app, raise_errors=True)
    days = [date(2027, 1, n) for n in (1, 2, 3, 4)]
    assert log == [3, 2, 1, 4, (days[:3], [], days[3])]


def test_large_results_are_read_from_the_children_on_every_resume(app, task):
    page = task(lambda n: str(n) * 600_000, name="page")

    @task
    def book() -> list[str]:
        pages = tarry.current().gather("pages", [page.prepare(1), page.prepare(2)])
        tarry.current().receive("go")
        return [f"{text[0]} {len(text)}" for text in pages]

    job = book.enqueue()
    drain(app)
    job.signal("go")
    drain(app)
    assert job.result(0) == ["1 600000", "2 600000"]


@pytest.mark.integration
def test_a_failed_child_fails_its_parent_and_a_replay_replays_it(app, task, ship, log, broken):
    slow = task(lambda: tarry.current().receive("go"), name="slow")

    @task(attempts=5, backoff=0)
    def order() -> int:
        return len(
            tarry.current().gather("ship", [ship.prepare(1), ship.prepare(2), slow.prepare()])
        )

    broken.add(2)
    job = order.enqueue()
    drain(app)
    waiter = app.job(job.steps()[0].job_ids[2])
    assert (job.status().state, job.status().attempt) == ("failed", 1)
    assert last_error(job).startswith("JobFailed: step 'ship': job ")
    assert "parcel 2 is lost" in last_error(job)
    assert waiter.status().reason == f"its parent job {job.id} failed"

    broken.clear()
    job.replay()
    drain(app)
    waiter.signal("go")
    drain(app)
    assert (job.result(0), log, totals(app)) == (3, [1, 2, 2], {"succeeded": 4})


def test_a_caught_failure_stays_a_failure(app, task, ship, log, broken):
    @task
    def order() -> str:
        run = tarry.current()
        try:
            outcome = str(run.call("ship", ship.prepare(1)))
        except tarry.JobFailed:
            outcome = "by post"
        run.step("notify", ship, 2)
        return outcome

    broken |= {1, 2}
    job = order.enqueue()
    drain(app)
    broken.clear()
    job.replay()
    drain(app)
    assert (job.result(0), log) == ("by post", [1, 2, 2])


def test_return_exceptions_waits_for_every_child(app, task, ship, broken):
    @task
    def order() -> list[str]:
        calls = [ship.prepare(1), ship.prepare(2), ship.using(delay=60).prepare(3)]
        results = tarry.current().gather("ship", calls, return_exceptions=True)
        return [type(result).__name__ for result in results]

    broken.add(1)
    job = order.enqueue()
    drain(app)
    assert job.status().reason == "waiting for the children of step 'ship'"
    app.job(job.steps()[0].job_ids[2]).cancel()
    drain(app)
    assert job.result(0) == ["JobFailed", "date", "JobCancelled"]


def test_a_cancel_reaches_every_descendant(app, task):
    @task
    def tree(depth: int) -> None:
        if depth:
            tarry.current().gather("below", [tree.prepare(depth - 1)] * 2)
        tarry.current().receive("never")

    job = tree.enqueue(2)
    drain(app)
    job.cancel()
    assert totals(app) == {"cancelled": 7}
    assert timeline(job) == [("below", "cancelled")]


def test_a_cancel_reaches_more_children_than_one_transaction_holds(app, task, ship):
    calls = [ship.using(delay=60).prepare(1)] * 1100
    job = task(lambda: tarry.current().gather("ship", calls)).enqueue()
    drain(app)
    job.cancel()
    drain(app)
    assert totals(app) == {"cancelled": 1101}


def test_a_duplicate_is_awaited_but_not_cancelled(app, task):
    shared = task(lambda: tarry.current().receive("go"), name="shared", unique=True)
    done = task(lambda: "done", name="done").using(key="done")

    @task
    def order() -> list[str]:
        return tarry.current().gather("all", [shared.prepare(), done.prepare(), shared.prepare()])

    existing, _ = shared.enqueue(), done.enqueue()
    cancelled, job = order.enqueue(), order.enqueue()
    drain(app)
    cancelled.cancel()
    existing.signal("go", "x")
    drain(app)
    assert job.result(0) == ["x", "done", "x"]
    assert totals(app) == {"succeeded": 3, "cancelled": 1}


def test_a_job_cannot_call_its_own_duplicate(app, task):
    loop = task(lambda: tarry.current().call("again", loop.prepare()), unique=True)
    job = loop.enqueue()
    drain(app)
    assert "would wait for itself" in last_error(job)


def test_the_attempts_and_backoff_of_a_call_are_its_childs(app, task, ship, log, broken):
    step = tarry.Step("ship", attempts=3, backoff=[0, 500])
    broken.add(1)
    job = task(lambda: tarry.current().call(step, ship.prepare(1))).enqueue()
    drain(app)
    child = app.job(job.steps()[0].job_ids[0]).status()
    assert 499 < (child.run_at - child.errors[-1].at).total_seconds() < 501
    drain(app, retry_now=True)
    assert (job.status().state, log) == ("failed", [1, 1, 1])


@pytest.mark.repairs
@pytest.mark.parametrize("lost", ["children/", "timer/", "count"])
def test_a_parent_whose_wake_up_was_lost_is_repaired(app, task, ship, lost):
    @task
    def order() -> None:
        if lost == "timer/":
            tarry.current().receive("never", timeout=0.05)
        tarry.current().call("ship", ship.using(delay=60).prepare(1))

    job, store = order.enqueue(), app._core.store
    while job.status().state != "waiting":  # a slow machine may miss the timeout
        job.replay() if job.status().ended else None
        drain(app)

    def end_child_unseen(tx):
        (row,) = tx.jobs.values()
        row.state, row.result = tarry.State.SUCCEEDED, b'"2027-01-01"'
        tx.save(row)

    keys = [record.key for record in store.scan(lost, 9)]
    store.transact(lambda tx: tx.deletes.update(keys))
    if lost != "timer/":
        store.transact(end_child_unseen, jobs=job.steps()[0].job_ids)
    repairer = Repairer(app._engine)
    until(lambda: repairer.step() and job.status().state == "ready")
    assert app._engine.repairs == 1

"""Jobs with features finish in batches. The test acts as the worker, and counts its requests."""

import pytest

import tarry
from tarry._jobs.runtime import admission, complete
from tarry._jobs.runtime.handoff import Handoff
from tarry._jobs.runtime.successes import SuccessBatch
from tarry._jobs.state import lifecycle
from tarry._stores.contract import Success
from tests.support.jobs import claim_from, totals
from tests.support.round_trips import round_trips

pytestmark = pytest.mark.integration

FEATURES = {
    "progress": {},
    "batch": {},
    "unique": {"unique": True},
    "rate": {"rate": tarry.Rate(1000, 60)},
    "limit": {"concurrency": 1000},
    "limit per key": {"concurrency": tarry.Limit(2, per="n")},
}


def declare(app, name="work", **options):
    def work(n: int = 0) -> None: ...

    return app.task(work, name=name, **options)


def start(app, count=1000, token="w/1"):
    jobs = claim_from(app._core.store, "default", count, token, "paused/default")
    return admission.admit(app._engine, jobs, token).shared


def succeed(app, jobs, token="w/1", offer=None, report=None):
    """Return the ids of the jobs that had to be stored one by one."""
    batch = SuccessBatch(
        app._engine,
        [Success(job.id, token, b"null", 60) for job in jobs],
        {job.id: job for job in jobs if job.metadata},
        {(job.id, token): report for job in jobs if report},
    )
    left = complete.finish(app._engine, batch.plain) if batch.plain else []
    left += complete.as_outcomes([*(batch.store(offer) if batch.batched else []), *batch.general])
    if left:
        complete.record(app._engine, left)
    return [outcome.id for outcome in left]


def hand_off(app, jobs, room=100, token="w/1", next_token="w/2"):
    offer = Handoff("default", room, next_token)
    assert succeed(app, jobs, token, offer) == []
    return offer.admitted(app._engine).shared


@pytest.mark.one_partition
def test_the_requests_of_a_batch_do_not_grow_with_its_jobs(app):
    def requests(feature, task, count):
        calls = [task.prepare(n) for n in range(count)]
        app.batch(calls) if feature == "batch" else app.enqueue_many(calls)
        with round_trips() as counted:
            jobs = start(app)
            assert len(jobs) == count
            assert succeed(app, jobs, report=(1, 2, "") if feature == "progress" else None) == []
        return counted.count

    for place, (feature, options) in enumerate(FEATURES.items()):
        task = declare(app, f"task{place}", **options)
        requests(feature, task, 3)  # scripts are loaded
        assert requests(feature, task, 60) == requests(feature, task, 3), feature
    assert totals(app) == {"succeeded": 66 * len(FEATURES)}


@pytest.mark.stores("memory", "sqlite", "postgres", "mysql", "redis", soak="pgbouncer")
def test_a_link_of_a_chain_takes_at_most_three_requests(app):
    task = declare(app)
    links = app.chain(*[task.prepare(n) for n in range(12)])
    jobs, requests = start(app), []
    for place, link in enumerate(links, 1):
        assert [job.id for job in jobs] == [link.id]
        with round_trips() as counted:
            jobs = hand_off(app, jobs, token=f"w/{place}", next_token=f"w/{place + 1}")
        requests.append(counted.count)

    assert max(requests[3:-1]) <= 3, requests
    assert totals(app) == {"succeeded": 12}


def test_a_limit_passes_to_the_next_jobs_in_their_order(app):
    task = declare(app, concurrency=2)
    jobs = app.enqueue_many([task.prepare(n) for n in range(5)])
    urgent = task.using(priority=5).enqueue()

    second = hand_off(app, start(app))
    assert [job.id for job in second] == [urgent.id, jobs[2].id]
    assert totals(app) == {"succeeded": 2, "running": 2, "waiting": 2}
    assert (urgent.status().state, urgent.status().attempt) == ("running", 1)

    third = hand_off(app, second, room=1, token="w/2", next_token="w/3")
    assert [job.id for job in third] == [jobs[3].id]
    assert [job.id for job in start(app, token="w/4")] == [jobs[4].id]
    assert task.enqueue().status().state == "waiting"


@pytest.mark.parametrize("obstacle", ["a ready job", "a pause"])
def test_a_handoff_takes_no_job_that_a_claim_would_not_take(app, obstacle):
    task = declare(app)
    _, link = app.chain(task.prepare(), task.prepare())
    running = start(app)
    task.enqueue() if obstacle == "a ready job" else app.queue("default").pause()

    assert hand_off(app, running) == []
    assert link.status().state == "ready"


@pytest.mark.logic
@pytest.mark.parametrize(
    ("settings", "state"),
    [({"delay": 60}, "scheduled"), ({"queue": "other"}, "ready"), ({"expires": 1e-6}, "cancelled")],
)
def test_a_link_that_may_not_start_here_and_now_is_not_taken(app, settings, state):
    task = declare(app)
    _, link = app.chain(task.prepare(), task.using(**settings).prepare())

    assert hand_off(app, start(app)) == []
    assert link.status().state == state


def test_a_job_that_changed_while_it_ran_is_read_again(app):
    task = declare(app, unique=True)
    cancelled, followed, same = app.enqueue_many([task.prepare(n) for n in range(3)])
    running = start(app)
    cancelled.cancel()
    follower = task.using(after=[followed]).enqueue(3)

    assert set(succeed(app, running)) == {cancelled.id, followed.id}
    states = [job.status().state for job in (cancelled, followed, same)]
    assert states == ["cancelled", "succeeded", "succeeded"]
    app._engine.timers.run_due(follow_ups_too=True)
    assert follower.status().state == "ready"
    assert not {task.enqueue(n).id for n in range(3)} & {cancelled.id, followed.id, same.id}


def test_a_success_that_is_stored_twice_counts_once(app):
    task = declare(app)
    batch = app.batch([task.prepare(n) for n in range(3)], then=task.prepare())
    running = start(app, 2)

    assert succeed(app, running) == []
    assert len(succeed(app, running)) == 2  # as after a lost reply
    assert totals(app) == {"succeeded": 2, "ready": 1, "waiting": 1}
    assert batch.status().succeeded == 2


def test_the_last_progress_is_stored_with_the_success(app):
    jobs = [declare(app).enqueue(), declare(app, "unique", unique=True).enqueue()]

    assert succeed(app, start(app), report=(2, 2, "Done")) == []
    assert [job.status().progress for job in jobs] == [tarry.Progress(2, 2, "Done")] * 2


def test_a_refused_success_is_logged_but_a_repeated_one_is_not(app, caplog):
    def take_back(tx):
        loaded = tx.job(job.id)
        loaded.metadata.lease_expirations += 1
        lifecycle.requeue(app._engine, tx, loaded)

    def warnings_about(runs, token):
        caplog.clear()
        succeed(app, runs, token)
        return caplog.text.count(f"work {job.id} was taken back from this worker")

    job = declare(app).enqueue()
    stale = start(app, token="w/1")
    app._engine.transact(take_back, [job.id])
    assert warnings_about(stale, "w/1") == 1

    current = start(app, token="w/2")
    assert warnings_about(current, "w/2") == 0
    assert warnings_about(current, "w/2") == 0  # as after a lost reply
    assert warnings_about(stale, "w/1") == 1
    assert totals(app) == {"succeeded": 1}

"""Promise 6, and cancelling jobs that run."""

import time

import pytest

import tarry
from tests.support.jobs import is_dead, reaches
from tests.support.waiting import until

pytestmark = [pytest.mark.crash, pytest.mark.stores("sqlite")]


@pytest.mark.stores("sqlite", soak="shared")
def test_a_timeout_stops_a_job_deadlocked_in_c_and_its_program(cluster, worker, send):
    neighbour = send("gated", {"gate": "go"})
    job = send("deadlocks")
    worker()

    (error,) = reaches(job, "failed").errors

    assert (error.type, error.message) == ("TimeoutError", "stopped after 0.5 s")
    (entry,) = [entry for entry in cluster.journal("start") if "program" in entry]
    until(lambda: is_dead(entry["pid"]) and is_dead(entry["program"]))
    cluster.open("go")
    reaches(neighbour, "succeeded")
    assert len(cluster.journal("start", gate="go")) == 1


def test_more_timeouts_than_slots_leave_the_worker_working(worker, send):
    stuck = [send("oversleeps") for _ in range(2)]
    worker("--threads", 1)

    for job in stuck:
        assert [error.attempt for error in reaches(job, "failed").errors] == [1, 2]
    assert send("quick", {"n": 7}).result(60) == 7


def test_short_jobs_follow_each_other_in_a_process_and_only_a_bad_one_is_blamed(cluster, worker):
    timed = cluster.app.task(name="timed")(lambda n, then="return": None)
    calls = [timed.prepare(n) for n in range(300)]
    calls[100], calls[200] = (
        timed.using(timeout=0.3).prepare(100, "hang"),
        timed.prepare(200, "exit"),
    )
    jobs = cluster.app.enqueue_many(calls)
    exits, hangs = jobs.pop(200), jobs.pop(100)
    worker("--threads", 2)

    assert [error.type for error in reaches(hangs, "failed").errors] == ["TimeoutError"]
    assert {error.type for error in reaches(exits, "failed").errors} == {"Crashed"}
    for job in jobs:
        status = reaches(job, "succeeded")
        assert (status.attempt, status.errors) == (1, [])
    starts = cluster.journal("timed", then="return")
    assert sorted(entry["n"] for entry in starts) == sorted(set(range(300)) - {100, 200})
    assert len({entry["pid"] for entry in starts}) <= 2 + 3  # the slots, and the three that died


def test_an_async_timeout_cancels_the_job_and_kills_its_program(cluster, worker, send):
    job = send("awaits_program")
    worker()

    (error,) = reaches(job, "failed").errors

    assert error.type == "TimeoutError"
    assert "await program.wait()" in error.traceback
    until(lambda: is_dead(cluster.journal("start")[0]["program"]))


def test_an_async_job_that_never_yields_is_killed_at_no_cost_to_others(cluster, worker, send):
    bystander = send("agated", {"gate": "go", "n": 5})
    worker()
    cluster.sees("start")

    assert reaches(send("never_yields"), "failed").errors[0].type == "TimeoutError"

    cluster.open("go")
    assert bystander.result(60) == 5
    assert (bystander.status().attempt, bystander.status().errors) == (1, [])


@pytest.mark.stores("postgres", soak="shared")
def test_cancel_interrupts_running_jobs_of_each_kind(cluster, worker, send):
    jobs = [send("cooperative"), send("agated", {"gate": "never"}), send("isolated", {"gate": "x"})]
    worker()
    cluster.sees("start", 3)

    assert [job.cancel() for job in jobs] == [True] * 3

    for job in jobs:
        with pytest.raises(tarry.JobCancelled):
            job.result(60)
    assert len(cluster.journal("interrupted")) == 2
    (entry,) = cluster.journal("start", gate="x")
    until(lambda: is_dead(entry["pid"]) and is_dead(entry["program"]))


def test_a_cancelled_job_cannot_be_replayed_while_it_still_runs(cluster, worker, send):
    job = send("gated", {"gate": "go"})
    worker()
    cluster.sees("start")

    job.cancel()

    with pytest.raises(tarry.InvalidState, match="running"):
        job.replay()
    cluster.open("go")
    assert reaches(job, "cancelled").result is None


@pytest.mark.stores("sqlite")
def test_a_rate_counts_jobs_when_their_process_is_ready(cluster, worker, send):
    jobs = [send("rated") for _ in range(4)]
    worker(env={"TEST_CHILD_WAITS": "1"})
    cluster.sees("starting")
    send("quick", delay=1.5).result(60)  # a whole period of the rate passes
    cluster.open("import")
    opened = time.time()

    ends = sorted(reaches(job, "succeeded").finished_at.timestamp() for job in jobs)
    assert ends[2] >= opened + 1

"""Promises 1 to 5, with real processes and real signals."""

import contextlib
import os
import signal
import time

import psutil
import pytest

import tarry
from tests.support.jobs import is_dead, reaches, totals
from tests.support.server import binary
from tests.support.waiting import until

pytestmark = [pytest.mark.crash, pytest.mark.stores("shared")]


@pytest.mark.stores("sqlite", "mysql", soak="shared")
def test_killing_the_whole_worker_loses_nothing(cluster, worker, send):
    jobs = [send("gated", {"gate": "go", "n": n}) for n in range(20)]
    first = worker(lease=2)
    cluster.sees("start", 8)
    first.kill()
    cluster.open("go")
    worker(lease=2)

    assert [reaches(job, "succeeded").attempt for job in jobs] == [1] * 20
    assert sorted(entry["n"] for entry in cluster.journal("end")) == list(range(20))


@pytest.mark.long
@pytest.mark.stores("sqlite")
def test_with_default_settings_another_worker_takes_over(cluster, worker, send):
    job = send("gated", {"gate": "go"})
    first = worker()
    cluster.sees("start")
    second = worker().logs("serves")
    first.kill()
    cluster.open("go")

    reaches(job, "succeeded")
    assert cluster.journal("start")[1]["parent"] == second.pid


@pytest.mark.stores("sqlite")
def test_children_and_their_programs_die_with_the_supervisor(cluster, worker, send):
    send("isolated", {"gate": "never"})
    send("holds_gil", {"seconds": 170})
    supervisor = worker()
    cluster.sees("start", 2)
    family = [process.pid for process in supervisor.family()]
    assert len(family) >= 4

    os.kill(supervisor.pid, signal.SIGKILL)

    until(lambda: all(map(is_dead, family)))


@pytest.mark.stores("sqlite", soak="shared")
def test_a_job_that_exits_its_process_fails_alone(cluster, worker, send):
    bystanders = [send("gated", {"gate": "go", "n": n}) for n in range(2)]
    culprit = send("exits", {"when": "crash"})
    worker()
    cluster.sees("start", 2)
    cluster.open("crash")

    status = reaches(culprit, "failed")
    cluster.open("go")

    assert len(cluster.journal("exits")) == 3
    assert (status.errors[-1].type, status.errors[-1].message) == (
        "Crashed",
        "its process exited with status 3",
    )
    for job in bystanders:
        status = reaches(job, "succeeded")
        assert (status.attempt, status.errors) == (1, [])


@pytest.mark.stores("sqlite")
def test_a_segfault_among_many_tiny_jobs_harms_only_itself(cluster, worker, send):
    for n in range(300):
        send("tiny", {"n": n})
        if n == 200:
            culprit = send("segfaults")

    assert worker("--burst").wait() == 0

    assert totals(cluster.app) == {"succeeded": 300, "failed": 1}
    assert "signal 11" in culprit.status().errors[-1].message
    assert {status.attempt for status in cluster.app.jobs(task="tiny")} == {1}


@pytest.mark.long
@pytest.mark.stores("sqlite")
def test_a_job_that_kills_its_worker_ends_as_a_dead_letter(cluster, worker, send):
    culprit = send("kills_worker")
    bystander = send("gated", {"gate": "go"})
    running = worker(lease=1)

    def restart_until_failed():
        nonlocal running
        if running.popen.poll() is not None:
            running = worker(lease=1)
        return culprit.status().state == "failed"

    # The bystander may get its trial first, which holds up the culprit's until it has ended.
    until(lambda: restart_until_failed() or len(cluster.journal("kills")) >= 2, 90)
    cluster.open("go")
    until(restart_until_failed, 120, cluster.report)

    assert 3 <= len(cluster.journal("kills")) <= 5
    assert reaches(bystander, "succeeded").errors == []


@pytest.mark.stores("postgres", soak="shared")
@pytest.mark.parametrize("fail", [False, True])
def test_a_worker_resumed_after_sigstop_cannot_overwrite_its_successor(cluster, worker, send, fail):
    job = send("late_writer", {"fail": fail})
    first = worker(lease=2, env={"TEST_NAME": "first"})
    cluster.sees("start", name="first")
    first.pause()
    worker(lease=10, env={"TEST_NAME": "second"})
    cluster.sees("start", name="second")
    before = job.status()

    cluster.open("first")
    first.resume()
    cluster.sees("end", name="first")
    assert first.stop() == 0  # so it has sent all that it had to say

    assert job.status() == before
    assert cluster.journal("refused", name="first")
    assert f"{job.id} was taken back from this worker" in first.log()
    cluster.open("second")
    assert job.result(60) == "second"
    assert (job.status().errors, job.status().progress.message) == ([], "second")


@pytest.mark.stores("sqlite", soak="shared")
def test_a_job_holding_the_gil_keeps_its_lease(cluster, worker, send):
    for _ in range(2):
        worker(lease=2).logs("serves")
    job = send("holds_gil", {"seconds": 7})

    reaches(job, "succeeded")

    assert len(cluster.journal("start")) == 1


@pytest.mark.stores("mysql", soak="shared")
@pytest.mark.parametrize("count", [1000, pytest.param(10_000, marks=pytest.mark.soak)])
def test_rescue_never_takes_a_healthy_job(cluster, worker, send, count):
    long = send("gated", {"gate": "go"})
    for _ in range(2):
        worker(lease=3)
    started = cluster.sees("start")[0]["time"]
    app = tarry.App(cluster.url, namespace=cluster.env["TARRY_NAMESPACE"])
    tiny = app.task(lambda n: None, name="tiny")
    for first in range(0, count, 1000):
        app.enqueue_many(tiny.prepare(n) for n in range(first, first + 1000))
    until(lambda: totals(app).get("succeeded") == count and time.time() > started + 7, 120)
    cluster.open("go")

    reaches(long, "succeeded")
    assert {status.attempt for status in app.jobs()} == {1}
    assert len(cluster.journal("start")) == 1
    assert not any("Took back" in process.log() for process in cluster.processes)
    app.close()


@pytest.mark.stores("sqlite", soak="shared")
def test_a_delayed_job_is_held_by_nobody_and_runs_once_on_time(cluster, worker, send):
    for _ in range(3):
        worker(lease=1).logs("serves")
    job = send("quick", delay=5)
    due = job.status().run_at

    def held_early():
        status = job.status()
        assert status.started_at is None or status.started_at >= due
        return status.ended

    until(held_early)
    assert len(cluster.journal("quick")) == 1
    assert cluster.journal("quick")[0]["time"] >= due.timestamp()


@pytest.mark.stores("sqlite")
def test_a_worker_whose_children_cannot_start_exits_and_takes_no_job(worker, send):
    job = send("quick")
    process = worker(env={"TEST_CHILD_FAILS": "1"})

    assert process.wait() == 1
    assert "ZeroDivisionError" in process.log()
    assert "Error: a child process exited with status 1 while starting" in process.log()
    assert (job.status().state, job.status().attempt) == ("ready", 0)


@pytest.mark.long
@pytest.mark.stores("sqlite")
def test_the_culprit_among_many_is_found_by_halving(cluster, worker, send):
    bystanders = [send("agated", {"gate": "go", "n": n}) for n in range(15)]
    culprit = send("exits", {"when": "crash"})
    process = worker("--threads", 16)
    cluster.sees("start", 15)
    cluster.open("crash")
    sizes = []

    until(lambda: sizes.append(len(process.family())) or culprit.status().ended, 120)
    cluster.open("go")

    assert culprit.status().errors[-1].type == "Crashed"
    assert max(sizes) <= 10  # with a process for each job there would be 19
    assert len(cluster.journal("exits")) <= 6  # among 16, 8, 4 and 2, and then twice alone
    for job in bystanders:
        status = reaches(job, "succeeded")
        assert (status.attempt, status.errors) == (1, [])


@pytest.mark.stores("sqlite")
def test_a_child_with_newer_code_fails_no_job_that_it_lacks(cluster, worker, send):
    process = worker()
    send("quick").result(60)
    cluster.open("deploy")
    os.kill(cluster.journal("quick")[0]["pid"], signal.SIGKILL)
    process.logs("was killed")
    dropped, changed = send("dropped"), send("gains_timeout")

    status = reaches(dropped, "waiting")
    assert (status.attempt, status.errors) == (0, [])
    assert "no longer has dropped" in process.log()
    assert reaches(changed, "failed").errors[-1].message == "stopped after 0.2 s"


@pytest.mark.stores("sqlite")
def test_as_pid_1_a_worker_leaves_no_zombies(cluster, worker, send):
    unshare = [binary("unshare", "util-linux"), "--user", "--map-root-user", "--pid", "--fork"]
    job = send("deadlocks")
    process = worker(prefix=[*unshare, "--mount-proc"])
    reaches(job, "failed")

    def has_zombies():
        with contextlib.suppress(psutil.NoSuchProcess):
            return any(member.status() == psutil.STATUS_ZOMBIE for member in process.family())
        return True

    until(lambda: not has_zombies())
    process.family()[1].terminate()
    assert process.wait() == 0
    assert "stopped" in process.log()

"""Sharing out work, stopping, recycling, reloading and logging."""

import json
import os
import signal
import time

import pytest

from tests.support.jobs import is_dead, reaches, totals
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.stores("sqlite")]


@pytest.mark.stores("postgres", soak="shared")
def test_sigterm_stops_claiming_and_keeps_the_lease_until_the_job_ends(cluster, worker, send):
    job = send("gated", {"gate": "go"})
    first = worker("--grace", 120, lease=2)
    cluster.sees("start")
    first.popen.terminate()
    first.logs("Stopping")
    later = send("quick")
    second = worker(lease=2)
    until(
        lambda: cluster.journal("quick") and time.time() > cluster.journal("quick")[0]["time"] + 4
    )
    cluster.open("go")

    assert first.wait() == 0
    assert job.status().state == "succeeded"
    assert len(cluster.journal("start")) == 1
    assert str(second.pid) in reaches(later, "succeeded").worker


@pytest.mark.stores("redis", soak="shared")
def test_after_the_grace_period_jobs_go_back_with_no_attempt_used(cluster, worker, send):
    stuck = [send("gated", {"gate": "never"}), send("agated", {"gate": "never"})]
    stuck.append(send("isolated", {"gate": "never"}))
    finishing = send("gated", {"gate": "go"})
    process = worker("--grace", 3)
    cluster.sees("start", 4)
    family = [p.pid for p in process.family()]
    process.popen.terminate()
    cluster.open("go")

    assert process.wait() == 0

    assert finishing.status().state == "succeeded"
    assert [(s.state, s.attempt, s.errors) for s in (j.status() for j in stuck)] == [
        ("ready", 0, [])
    ] * 3
    until(lambda: all(map(is_dead, family)))
    assert json.loads(cluster.cli("status", "--json").stdout)["workers"] == []


def test_a_second_signal_ends_the_grace_period(cluster, worker, send):
    job = send("gated", {"gate": "never"})
    process = worker("--grace", 170)
    cluster.sees("start")
    process.popen.send_signal(signal.SIGINT)
    process.logs("Stopping").popen.send_signal(signal.SIGINT)

    assert process.wait() == 0
    assert job.status().state == "ready"


def test_sigterm_to_every_process_as_systemd_sends_it_lets_jobs_finish(cluster, worker, send):
    job = send("gated", {"gate": "go"})
    process = worker()
    cluster.sees("start")
    for member in process.family():
        member.terminate()
    process.logs("Stopping")
    cluster.open("go")

    assert process.wait() == 0
    assert job.status().state == "succeeded"
    assert len(cluster.journal("start")) == 1


@pytest.mark.stores("redis", soak="shared")
def test_short_jobs_never_wait_behind_a_long_one_while_a_worker_is_free(cluster, worker, send):
    for _ in range(2):
        worker("--threads", 1)
    for n in range(200):  # teaches both workers to claim ahead
        warm_up = send("tiny", {"n": n})
    warm_up.result(60)
    cluster.app.queue("default").pause()
    long = send("gated", {"gate": "go"})
    short = [send("quick", {"n": n}) for n in range(10)]
    cluster.app.queue("default").resume()

    assert [job.result(60) for job in short] == list(range(10))
    assert long.status().state == "running"
    assert {entry["attempt"] for entry in cluster.journal("quick")} == {1}


def test_slots_bound_sync_async_and_isolated_jobs_together(cluster, worker, send):
    for name in ("gated", "agated", "isolated") * 2:
        send(name, {"gate": "go"})
    worker("--threads", 2, processes=2)
    cluster.sees("start", 4)

    assert totals(cluster.app) == {"running": 4, "ready": 2}
    cluster.open("go")
    until(lambda: totals(cluster.app) == {"succeeded": 6})


def test_no_queue_starves_behind_a_longer_one(cluster, worker, send):
    for _ in range(300):
        send("quick", {"n": 0}, queue="bulk")
    send("quick", {"n": 1}, queue="urgent")

    assert worker("--burst", "--threads", 1).wait() == 0

    assert [entry["n"] for entry in cluster.journal("quick")].index(1) < 10


def test_strict_order_empties_each_queue_before_the_next(cluster, worker, send):
    for n, queue in [(2, "low"), (1, "high"), (3, "other")] * 20:
        send("quick", {"n": n}, queue=queue)

    assert worker("--burst", "--threads", 1, "--strict", "--queues", "high, low").wait() == 0

    assert [entry["n"] for entry in cluster.journal("quick")] == [1] * 20 + [2] * 20
    assert cluster.app.counts()["other"] == {"ready": 20}


@pytest.mark.stores("mysql", soak="shared")
def test_burst_leaves_only_what_cannot_run_now(cluster, worker, send):
    cluster.app.queue("paused").pause()
    send("quick", queue="paused")
    send("quick", delay=3600)
    send("nobody.knows.this")
    send("quick", after=send("flaky"))

    assert worker("--burst").wait() == 0

    assert totals(cluster.app) == {"waiting": 1, "scheduled": 1, "ready": 1, "succeeded": 2}


def test_a_child_that_grows_too_large_is_replaced_after_its_jobs_end(cluster, worker, send):
    neighbour = send("gated", {"gate": "go"})
    process = worker("--max-memory", 150)
    cluster.sees("start")
    grown = send("leaks").result(60)
    process.logs("Replacing a child")

    send("quick").result(60)
    assert cluster.journal("quick")[0]["pid"] != grown
    cluster.open("go")
    assert neighbour.result(60) == grown
    until(lambda: is_dead(grown))


@pytest.mark.soak
def test_memory_threads_and_descriptors_stay_flat(cluster, worker, app):
    tiny, flaky = (app.task(lambda n: None, name=name) for name in ("tiny", "flaky"))
    process = worker("--log-level", "error")

    def usage_after(jobs):
        for _ in range(jobs // 1000):
            app.enqueue_many((flaky if n < 20 else tiny).prepare(n) for n in range(1000))
        until(lambda: set(totals(app)) == {"succeeded"}, 170)
        family = process.family()
        rss = sum(p.memory_info().rss for p in family) / 2**20
        return rss, sum(p.num_threads() for p in family), sum(p.num_fds() for p in family)

    warm, later = usage_after(30_000), usage_after(100_000)

    assert later[0] - warm[0] < 20
    assert later[1] - warm[1] < 8  # job threads start on demand, up to --threads
    assert later[2] - warm[2] < 12  # and so do connections, up to the pool's bound


def test_reload_picks_up_a_change_and_survives_a_syntax_error(cluster):
    source = cluster.folder / "clinic.py"
    text = "import tarry\napp = tarry.App()\n@app.task\ndef version() -> int: return {}\n"

    def save(content, age):
        source.write_text(content)
        os.utime(source, (time.time() - age,) * 2)  # cached bytecode goes by whole seconds

    save(text.format(1), 30)
    process = cluster.worker("clinic", "--reload")
    assert cluster.app.send("clinic.version").result(60) == 1
    save("def broken(", 20)
    process.logs("SyntaxError")
    save(text.format(2), 10)

    assert cluster.app.send("clinic.version").result(60) == 2
    assert process.stop() == 0


def test_json_logs_are_one_object_a_line_and_hold_no_arguments(worker, send):
    job = send("noisy", {"secret": "synthetic-secret"})
    process = worker("--burst", "--log-format", "JSON")
    process.wait()

    lines = [json.loads(line) for line in process.log().splitlines()]
    own = [line for line in lines if line.get("job_id") == job.id]
    assert {"clinic", "tarry"} == {line["logger"] for line in own}
    assert any("ValueError" in line.get("traceback", "") for line in own)
    assert "synthetic-secret" not in process.log()


def test_text_from_a_job_cannot_forge_a_log_line(worker, send):
    send("noisy", {"secret": "synthetic-secret"})
    process = worker("--burst")
    process.wait()

    log = process.log()
    assert "forged" in log
    assert not [line for line in log.splitlines() if line.startswith(("ERROR", "2026-01-01"))]
    assert "\x1b" not in log
    assert "synthetic-secret" not in log

"""Metrics, the worker's probe, and `tarry dashboard` as a process."""

import re
import socket
import sys
import time

import httpx
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import tarry
import tarry.web
from tarry._cli.dashboard import serve_probe
from tarry._cli.main import cli
from tarry.testing import Clock
from tarry.web import _probe
from tests.support.waiting import until
from tests.web.support import MARKUP, PAGES, READ, WRITE, bearer, with_sample_data


def samples(response):
    assert response.status_code == 200
    families = text_string_to_metric_families(response.text)
    found = (sample for family in families for sample in family.samples)
    return {(s.name, *(s.labels[label] for label in sorted(s.labels))): s.value for s in found}


def address(process, label):
    return until(
        lambda: re.search(rf"{label}: (http://[\d.:]+)/(\S*)\n", process.log()), 90, process.log
    )


def get(url, **options):
    return httpx.get(url, trust_env=False, timeout=60, **options)


def test_the_clusters_metrics_come_from_the_store(app, client):
    with with_sample_data(app, MARKUP), app.worker(queues="idle", cron=False):
        found = samples(client.get("/metrics"))
    assert found["tarry_jobs", MARKUP, "failed"] == 2
    assert found["tarry_jobs", MARKUP, "running"] == 0
    assert found["tarry_workers", "live"] == 1
    assert found["tarry_unknown_task_jobs", f"{MARKUP} unknown"] == 1
    for name in ("queue_paused", "breaker_open", "schedule_failed"):
        assert found[f"tarry_{name}", MARKUP] == 1


@pytest.mark.stores("memory")
def test_lateness_is_measured_with_no_worker_alive(app, client):
    app.schedules.add("push", app.task(name="push")(lambda: None), every=60)
    app.send("push")
    Clock(app).advance(3600)
    found = samples(client.get("/metrics"))
    assert 3600 <= found["tarry_queue_wait_seconds", "default"] < 3800
    assert 3540 <= found["tarry_schedule_late_seconds", "push"] < 3800


@pytest.mark.slow
@pytest.mark.stores("sqlite")
def test_the_probe_passes_while_busy_and_fails_when_claiming_stalls(cluster):
    for _ in range(3):
        cluster.app.send("busy")
    worker = cluster.worker("tests.web.tasks:app", "--threads", 1, "--probe", 0, lease=4)
    probe = address(worker, "Probe")[1]
    assert probe.startswith("http://127.0.0.1:")
    cluster.sees("start")

    time.sleep(5)  # full, with jobs to spare, for longer than a stall may last
    until(lambda: get(f"{probe}/healthz").text == "ok\n")
    found = samples(get(f"{probe}/metrics"))
    assert (found["tarry_worker_jobs",], found["tarry_worker_slots",]) == (1, 1)
    assert found["tarry_repairs_total",] == 0

    cluster.open("stall")
    until(lambda: "claiming has stalled" in get(f"{probe}/healthz").text)
    assert get(f"{probe}/healthz").status_code == 503
    assert samples(get(f"{probe}/metrics"))["tarry_worker_healthy",] == 0

    cluster.open("recover")
    cluster.open("done")
    runs = ("tarry_runs_total", "succeeded", "default", "busy")
    until(lambda: samples(get(f"{probe}/metrics")).get(runs) == 3)
    assert samples(get(f"{probe}/metrics"))["tarry_run_seconds_total", "default", "busy"] > 5
    until(lambda: get(f"{probe}/healthz").status_code == 200)
    assert worker.stop() == 0


@pytest.mark.parametrize(
    ("loopback", "token", "sent", "status"),
    [
        (False, "", "", 401),
        (False, READ, WRITE, 401),
        (True, READ, "", 401),
        (False, READ, READ, 200),
    ],
)
def test_a_workers_metrics_need_a_token_beyond_loopback(monkeypatch, loopback, token, sent, status):
    monkeypatch.setattr(_probe, "is_loopback", lambda listener: loopback)
    monkeypatch.setattr(_probe._metrics, "of_worker", lambda supervisor: b"")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (
            _probe.ProbeServer(listener, None, token).answer("/metrics", f"Bearer {sent}")[0]
            == status
        )


@pytest.mark.parametrize("given", ["http", "65536", "127.0.0.1:", "-1", "127.0.0.1"])
def test_a_bad_probe_address_is_explained(given):
    with pytest.raises(tarry.ConfigError, match="a port or HOST:PORT"):
        serve_probe(given, None)


def test_a_port_in_use_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(cli, ["dashboard", "--url", "memory://", "--port", str(port)])
    assert f"cannot listen on 127.0.0.1, port {port}" in str(result.exception)


def test_a_missing_extra_is_named(monkeypatch):
    for module in ("uvicorn", "a2wsgi"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "[web]" in str(CliRunner().invoke(cli, ["dashboard", "--url", "memory://"]).exception)
    with pytest.raises(tarry.ConfigError, match=r"\[web\]"):
        tarry.web.wsgi(tarry.App("memory://"), auth=WRITE)


@pytest.fixture
def start(cluster):
    def start(*flags, **env):
        argv = (sys.executable, "-m", "tarry", "dashboard", "--url", cluster.url, "--port", 0)
        process = cluster.start(
            *argv, *flags, env={"TARRY_TOKEN": "", "TARRY_READ_TOKEN": ""} | env
        )
        return process, *address(process, "Dashboard").groups()

    return start


@pytest.mark.slow
@pytest.mark.stores("sqlite")
def test_standalone_it_needs_no_app_binds_to_loopback_and_prints_a_token(cluster, start):
    with with_sample_data(cluster.app, "word"):
        process, url, fragment = start()
        headers = bearer(fragment.removeprefix("#token="))

        listening = [c.laddr.ip for c in process.family()[0].net_connections() if not c.raddr]
        assert listening == ["127.0.0.1"]
        assert get(f"{url}/api/jobs").status_code == 401
        for path in set(PAGES) - {"/workers"}:
            assert "word" in get(url + path, headers=headers).text, path
        httpx.post(
            f"{url}/api/schedules/word/trigger", headers=headers, trust_env=False, timeout=60
        )
    process.logs("at 127.0.0.1: POST /api/schedules/word/trigger: 201")
    process.stop()
    assert "Traceback" not in process.log()


@pytest.mark.slow
@pytest.mark.stores("sqlite")
def test_a_given_token_is_never_printed_and_read_only_overrules_it(cluster, start):
    cluster.app.send("task")
    process, url, _ = start("--read-only", "--root-path", "tarry/", TARRY_TOKEN=WRITE)

    assert 'href="/tarry/jobs"' in get(url, headers=bearer(WRITE)).text
    refused = httpx.post(
        f"{url}/api/queues/a/pause", headers=bearer(WRITE), trust_env=False, timeout=60
    )
    assert refused.status_code == 403
    assert WRITE not in process.log()

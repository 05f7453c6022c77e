"""The README's example, cron, the cache, the dashboard and SQLite, between Windows processes."""

import json
import re
import socket
import sys
import urllib.request
from pathlib import Path
from queue import SimpleQueue

import pytest

from tarry._jobs.model.worker_record import registered
from tarry._stores.sql.sqlite.write_lock import WriteLock
from tests.support.cluster import ROOT
from tests.support.waiting import until
from tests.windows.console import CTRL_C, press

pytestmark = [pytest.mark.slow, pytest.mark.stores("sqlite")]


def test_the_example_of_the_readme(cluster):
    readme = (ROOT / "README.md").read_text("utf-8")
    (cluster.folder / "tasks.py").write_text(re.search(r"```python\n(.*?)```", readme, re.S)[1])
    del cluster.env["TARRY_URL"], cluster.env["TARRY_NAMESPACE"]

    producer = cluster.start(sys.executable, "tasks.py")
    assert producer.wait() == 0
    assert cluster.cli("worker", "tasks:app", "--burst").returncode == 0

    for app in ("tasks:app", f"{cluster.folder}\\tasks.py:app", "./tasks.py"):
        listed = cluster.cli("jobs", "--app", app).stdout
        assert re.search(rf"{producer.log().strip()}.*succeeded", listed)


def test_the_command_keeps_stars_and_writes_any_character(cluster):
    cluster.app.counts()  # makes the file
    (cluster.folder / "a file").touch()
    added = cluster.cli("enqueue", "病院")
    assert "病院" in cluster.cli("job", added.stdout.strip()).stdout
    assert "'*'" in cluster.cli("job", "*").stderr


def test_a_workflow_waits_and_resumes(worker, send):
    worker()
    job = send("approval")
    until(lambda: job.status().state == "waiting", 60)
    job.signal("more", 20)
    assert job.result(timeout=120) == 42


def test_two_workers_make_one_job_for_each_tick(cluster, worker):
    for _ in range(2):
        worker(env={"TEST_CRON": "1"})
    until(lambda: len(registered(cluster.app._core.store)) == 2, 60)
    cluster.sees("tick", len(cluster.journal("tick")) + 4)

    ticks = [entry["at"] for entry in cluster.journal("tick")]
    assert len(set(ticks)) == len(ticks) >= 4


def test_processes_share_one_load_and_see_an_invalidation(cluster, worker, send):
    for _ in range(2):
        worker("--threads", 1)
    jobs = [send("read_price", item="soap") for _ in range(2)]
    assert len({entry["pid"] for entry in cluster.sees("read", 2)}) == 2
    cluster.open("load")

    assert len({job.result(timeout=120) for job in jobs}) == len(cluster.journal("load")) == 1
    send("forget_price", item="soap").result(timeout=120)
    until(
        lambda: send("read_price", item="soap").result(timeout=120) and cluster.journal("load")[1:]
    )


def test_the_dashboard_and_the_probe_serve_until_ctrl_c(cluster, worker, send):
    def get(url):
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.headers.get_content_type(), reply.read().decode()

    token = "a-token-for-this-test-only"
    job = send("echo", value="病院")
    dashboard = cluster.start(
        sys.executable, "-m", "tarry", "dashboard", "--port", 0, env={"TARRY_TOKEN": token}
    )
    probe = re.search(r"Probe: (\S+)", worker("--probe", 0).logs("Probe: ").log())[1]
    job.result(timeout=120)
    base = re.search(r"Dashboard: (\S+)/", dashboard.logs("Dashboard: ").log())[1]

    page = get(f"{base}/jobs/{job.id}")[1]
    assert "病院" in page
    assert get(base + re.search(r'<script[^>]* src="([^"]+)"', page)[1])[0].endswith("javascript")
    assert json.loads(get(f"{base}/api/jobs/{job.id}")[1])["state"] == "succeeded"
    assert "echo" in get(f"{base}/jobs")[1]
    assert get(probe)[1] == "ok\n"
    press(dashboard, CTRL_C)
    dashboard.wait()
    assert "Traceback" not in dashboard.log()


def test_many_processes_create_and_fill_one_file(cluster):
    script = "import tarry\napp = tarry.App()\nfor n in range(100): app.send('echo')"
    producers = [cluster.start(sys.executable, "-c", script) for _ in range(4)]
    assert [producer.wait() for producer in producers] == [0] * 4
    assert cluster.app.counts() == {"default": {"ready": 400}}


def test_the_write_lock_has_one_holder_and_a_wait_can_be_given_up(tmp_path):
    first, second, third = (WriteLock(str(tmp_path / "lock")) for _ in range(3))
    assert first.acquire(1)
    assert not second.acquire(0.01)
    first.release()
    until(lambda: not second._waiting)
    assert third.acquire(30)


def test_notifications_cross_processes_and_a_killed_listener_is_cleared_away(cluster):
    script = (
        "import tarry, time\n"
        "tarry.App()._core.store.listen('news', lambda text: print('got', text, flush=True))\n"
        "print('listening', flush=True); time.sleep(600)"
    )
    store, heard = cluster.app._core.store, SimpleQueue()
    listener = cluster.start(sys.executable, "-c", script).logs("listening")
    store.publish("news", "one")
    listener.logs("got one")
    listener.kill()

    store.listen("news", heard.put)
    store.publish("news", "two")
    assert heard.get(timeout=120) == "two"
    (entry,) = Path(f"{store.path}-wake").iterdir()
    with socket.socket(type=socket.SOCK_DGRAM) as stranger:
        for junk in (b"without the secret", b"x" * 5000):
            stranger.sendto(junk, ("127.0.0.1", int(entry.suffix[1:])))
    store.publish("news", "three")
    assert heard.get(timeout=120) == "three"

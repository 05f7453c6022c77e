"""No call blocks the whole process under gevent, whenever the process was patched."""

import contextlib
import fcntl
import os
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("gevent"), reason="pip install gevent"),
]

ROOT = Path(__file__).parents[2]
PRELOADED = "used, forked, patched"


def start(url, namespace, order, scenario):
    command = [sys.executable, "-m", "tests.under_gevent.program", url, namespace, order, scenario]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


def assert_succeeds(process):
    _, errors = process.communicate("\n")
    assert process.returncode == 0, errors
    # Python reports a KeyError for each thread that started before the patch and ends after it.
    assert errors.count("Traceback") == errors.count("del _active["), errors
    return errors


@pytest.mark.stores("sqlite", "postgres", soak=["mysql", "redis"])
@pytest.mark.parametrize(
    "order", [pytest.param("patched first", marks=pytest.mark.soak), PRELOADED]
)
def test_many_greenlets_use_every_feature(url, namespace, order):
    assert_succeeds(start(url, namespace, order, "crowd"))


@pytest.mark.stores("sqlite", soak="redis")
@pytest.mark.parametrize("order", ["patched first", "imported, forked, patched", "used, patched"])
def test_the_patch_may_come_at_any_time(url, namespace, order):
    assert_succeeds(start(url, namespace, order, "crowd"))


@pytest.mark.stores("mysql", soak=["sqlite", "postgres"])
def test_a_greenlet_may_yield_inside_its_transaction(url, namespace):
    assert_succeeds(start(url, namespace, PRELOADED, "transactions"))


@pytest.mark.stores("postgres", soak=["sqlite", "redis"])
def test_background_greenlets_do_not_continue_in_a_forked_child(url, namespace):
    assert "Lost lock" not in assert_succeeds(start(url, namespace, "patched first", "fork_again"))


@pytest.mark.stores("sqlite")
def test_a_greenlet_that_was_woken_before_a_fork_runs_only_in_the_parent(url, namespace):
    assert_succeeds(start(url, namespace, "patched first", "fork_after_wakeups"))


@pytest.mark.stores("redis", soak=["postgres", "mysql"])
def test_a_silent_server_blocks_only_its_callers(app, url, namespace, proxy):
    app.counts()
    process = start(proxy.route(url), namespace, PRELOADED, "outage")
    process.stdout.readline()
    proxy.silence()
    assert_succeeds(process)


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("holder", ["another tarry", "another program"])
def test_a_locked_file_blocks_only_its_writers(url, namespace, holder):
    process, path = start(url, namespace, PRELOADED, "outage"), url.removeprefix("sqlite:///")
    process.stdout.readline()
    with open(f"{path}-lock") as lock, contextlib.closing(sqlite3.connect(path)) as connection:
        if holder == "another tarry":
            fcntl.flock(lock, fcntl.LOCK_EX)
        else:
            connection.execute("BEGIN IMMEDIATE")
        assert_succeeds(process)


@pytest.mark.skipif(not find_spec("gunicorn"), reason="pip install gunicorn")
@pytest.mark.stores("postgres", soak="sqlite")
def test_gunicorn_with_preload_serves_concurrent_requests(app, url, namespace, tmp_path):
    def get(_):
        with contextlib.closing(HTTPConnection(*listener.getsockname(), timeout=60)) as connection:
            connection.request("GET", "/cold")
            return connection.getresponse().read()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["-k", "gevent", "-w", "2", "--preload", "-b", f"fd://{listener.fileno()}"]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "tests.under_gevent.web:application"],
            cwd=ROOT,
            env=os.environ | {"TARRY_URL": url, "TARRY_NAMESPACE": namespace, "HOME": tmp_path},
            pass_fds=[listener.fileno()],
        )
        try:
            with ThreadPoolExecutor(20) as clients:
                assert set(clients.map(get, range(40))) == {b"hello /cold"}
        finally:
            server.terminate()
            server.wait()
    assert app.counts() == {"default": {"ready": 40 + 2}}  # the requests, and one load per path

"""The servers that tests use: shared by all runners, always stopped, and on reserved ports."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.cluster import ROOT
from tests.support.server import HOST, free_port
from tests.support.waiting import until

INNER_TESTS = """
import os, pathlib, time, pytest

@pytest.mark.stores("redis")
@pytest.mark.parametrize("number", range(2))
def test_one(backend, number):
    here = pathlib.Path(__file__).parent
    (here / f"port-{os.getpid()}").write_text(str(backend.port))
    while not (here / "finish").exists():
        time.sleep(0.05)
"""


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex((HOST, port)) == 0


@pytest.mark.slow
@pytest.mark.stores("redis")
@pytest.mark.parametrize("ending", ["finished", "killed"])
def test_runners_share_one_server_which_stops_with_the_run(backend, tmp_path, ending):
    (tmp_path / "test_inner.py").write_text(INNER_TESTS)
    options = ["-p", "tests.conftest", "-p", "xdist.plugin", "-n", "2"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["TMPDIR"] = str(tmp_path)  # a killed run leaves its folder behind

    def ports():
        return [int(text) for path in tmp_path.glob("port-*") if (text := path.read_text())]

    argv = [sys.executable, "-m", "pytest", *options]
    with subprocess.Popen(argv, cwd=tmp_path, env=env, process_group=0) as run:
        try:
            until(lambda: len(ports()) == 2 or run.poll() is not None, 120)
            first, second = ports()
            assert first == second != backend.port
            assert is_listening(first)
            if ending == "killed":
                os.killpg(run.pid, signal.SIGKILL)
                until(lambda: not is_listening(first))
        finally:
            (tmp_path / "finish").touch()
    assert run.returncode == (0 if ending == "finished" else -signal.SIGKILL)
    assert not is_listening(first)


@pytest.mark.stores("redis")
def test_a_shared_server_refuses_what_would_disturb_other_tests(backend):
    with pytest.raises(AssertionError, match="private_server"):
        backend.kill()
    with pytest.raises(AssertionError, match="private_server"):
        backend.ask("CONFIG", "SET", "maxmemory", "0")


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(
    "statement",
    [
        "GRANT CREATE ON SCHEMA public TO nobody",
        "GRANT SELECT ON ALL TABLES IN SCHEMA public TO nobody",
        "revoke connect\non database postgres from nobody",
    ],
)
def test_a_shared_server_refuses_to_change_what_all_tests_use(backend, statement):
    with pytest.raises(AssertionError, match="private_server"):
        backend.sql(statement)


@pytest.mark.stores("postgres", "mysql")
@pytest.mark.private_server("max_connections=17")
def test_a_private_server_has_its_own_settings_and_keeps_commits_when_killed(backend, kind):
    backend.sql("CREATE TABLE kept AS SELECT 1 AS number")
    backend.kill()
    backend.start()

    assert backend.sql("SELECT number FROM kept") == [(1,)]
    show = "SHOW max_connections" if kind == "postgres" else "SELECT @@max_connections"
    assert int(backend.sql(show)[0][0]) == 17


def test_a_reserved_port_refuses_connections_until_a_server_takes_it():
    port = free_port()
    assert not is_listening(port)
    if psutil.LINUX:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind((HOST, port))
    with socket.create_server((HOST, port)):
        assert is_listening(port)

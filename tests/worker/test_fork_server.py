"""Isolated children are forks of a process that has imported tarry, and not the app."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.jobs import is_dead, reaches
from tests.support.waiting import until

pytestmark = [
    pytest.mark.crash,
    pytest.mark.stores("sqlite"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fork server"),
]

MODULE = """
import os, random, tarry
app = tarry.App()
IMPORTED_IN, DRAWN = os.getpid(), random.random()

@app.task(name="describe", timeout=60)
def describe():
    return {}, os.getpid(), IMPORTED_IN, os.getppid(), os.getsid(0), DRAWN
"""


def write(cluster, version):
    (cluster.folder / "clinic.py").write_text(MODULE.format(repr(version)))


def is_server_or_fork(process):
    return process.cmdline()[-1:] == ["fork-server"]


def run_and_kill(cluster, supervisor):
    """Run a job and end its child. Return the code's version, how it began, and a random number."""
    version, pid, imported_in, parent, session, drawn = cluster.app.send("describe").result(60)
    assert (imported_in, parent, session) == (pid, supervisor.pid, pid)
    was_forked = is_server_or_fork(psutil.Process(pid))
    before = supervisor.log().count("killed by signal 9")
    os.kill(pid, signal.SIGKILL)
    until(lambda: supervisor.log().count("killed by signal 9") > before)
    return version, was_forked, drawn


def test_a_fork_imports_the_app_itself_and_a_dead_server_is_replaced(cluster):
    write(cluster, "old")
    supervisor = cluster.worker("clinic")
    first = run_and_kill(cluster, supervisor)
    write(cluster, "newer")
    second = run_and_kill(cluster, supervisor)
    (server,) = filter(is_server_or_fork, supervisor.family())
    server.kill()
    until(lambda: is_dead(server.pid))
    third = run_and_kill(cluster, supervisor)

    assert [run[:2] for run in (first, second, third)] == [("old", True)] + [("newer", True)] * 2
    assert first[2] != second[2]


def test_a_process_that_has_threads_is_not_forked(cluster):
    (cluster.folder / "sitecustomize.py").write_text(
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    write(cluster, "only")
    supervisor = cluster.worker("clinic", env={"PYTHONPATH": str(cluster.folder)})

    assert run_and_kill(cluster, supervisor)[:2] == ("only", False)
    assert "Could not start" not in supervisor.log()


def test_a_stopped_fork_server_holds_up_neither_other_jobs_nor_the_exit(cluster, worker, send):
    supervisor = worker("--grace", 0)
    send("isolated", {"gate": "never"})
    child = cluster.sees("start")[0]["pid"]
    (server,) = [p for p in supervisor.family() if is_server_or_fork(p) and p.pid != child]
    server.suspend()
    waiting = send("isolated", {"gate": "never"})
    reaches(waiting, "running")

    assert send("quick", {"n": 3}).result(60) == 3
    assert supervisor.stop() == 0
    assert (waiting.status().state, is_dead(server.pid)) == ("ready", True)

"""Real `tarry` processes on one store, and a journal of what their jobs did."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

import tarry
from tarry._stores.sql.sqlite.write_lock import lock_file
from tests.support import repairs
from tests.support.server import alive, file_lock
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]


def note(event, **fields):
    """Called by jobs: add a line to the journal, which tarry knows nothing of."""
    line = json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **fields})
    path = Path(os.environ["TEST_FOLDER"], "journal")
    # On Windows, two processes that append can overwrite each other's lines.
    turn = file_lock(f"{path}-lock") if psutil.WINDOWS else contextlib.nullcontext()
    with turn, open(path, "a") as journal:
        journal.write(line + "\n")


def is_open(gate):
    return Path(os.environ["TEST_FOLDER"], f"gate-{gate}").exists()


def wait_at(gate):
    """Called by jobs: block until the test calls `cluster.open(gate)`."""
    until(lambda: is_open(gate), timeout=170)


def wrong_clock(seconds):
    """The environment of a process whose wall clock is off by so much."""
    # Not libfaketime, under which Python 3.11's sleeps fail or never end.
    path = [str(ROOT), str(Path(__file__).with_name("wrong_clock"))]
    return {"PYTHONPATH": os.pathsep.join(path), "TEST_CLOCK_OFFSET": str(seconds)}


class Process:
    def __init__(self, cluster, argv, env, cwd):
        self._cluster = cluster
        self._log = cluster.folder / f"process-{len(cluster.processes)}.log"
        with open(self._log, "w") as log:
            self.popen = subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # A console of its own, so that a Ctrl-C for it does not reach the tests.
                creationflags=subprocess.CREATE_NO_WINDOW if psutil.WINDOWS else 0,
            )
        self.pid = self.popen.pid
        self._paused = []

    def log(self):
        return self._log.read_text("utf-8", "replace")

    def logs(self, text):
        until(lambda: text in self.log(), message=self.log)
        return self

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.popen.poll() is None:
                root = psutil.Process(self.pid)
                return [root, *root.children(recursive=True)]
        return []

    def kill(self):
        """SIGKILL for the supervisor and all that it started, as when a host dies."""
        family = self.family()
        _signal(family, signal.SIGTERM if psutil.WINDOWS else signal.SIGKILL)
        self.popen.wait()
        until(lambda: not any(map(alive, family)))

    def pause(self):
        with self._cluster.between_writes():
            self._paused = self.family()
            _signal(self._paused, signal.SIGSTOP)
            until(lambda: all(not alive(p) or p.status() == "stopped" for p in self._paused[:1]))

    def resume(self):
        _signal(self._paused, signal.SIGCONT)

    def stop(self):
        self.popen.terminate()
        return self.wait()

    def wait(self):
        until(lambda: self.popen.poll() is not None, 60, self.log)
        return self.popen.returncode


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Cluster:
    """Workers load a module whose `tarry.App()` finds the store in the environment.

    `cluster.app` is on the same store and knows no task, so tests enqueue with `app.send`.
    """

    def __init__(self, url, namespace, folder):
        self.url, self.folder = url, Path(folder)
        self.app = tarry.App(url, namespace=namespace)
        self.processes = []
        self.env = {
            **os.environ,
            "TARRY_URL": url,
            "TARRY_NAMESPACE": namespace,
            "TEST_FOLDER": str(folder),
            "PYTHONPATH": str(ROOT),
        }
        self.env.pop("TARRY_APP", None)

    def start(self, *argv, env=None):
        process = Process(self, [str(a) for a in argv], self.env | (env or {}), self.folder)
        self.processes.append(process)
        return process

    def worker(self, module, *flags, processes=1, lease=None, env=None, prefix=()):
        flags += ("--processes", processes) + (("--lease", lease) if lease else ())
        return self.start(*prefix, sys.executable, "-m", "tarry", "worker", module, *flags, env=env)

    def cli(self, *argv, env=None, input=None):
        done = subprocess.run(
            [sys.executable, "-m", "tarry", *argv],
            env=self.env | (env or {}),
            cwd=self.folder,
            input=input,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )
        repairs.read(done.stderr)
        return done

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def journal(self, event=None, **fields):
        path = self.folder / "journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        wanted = (fields | ({"event": event} if event else {})).items()
        return [e for e in map(json.loads, lines) if all(e.get(k) == v for k, v in wanted)]

    def sees(self, event, count=1, timeout=60, **fields):
        """Wait until the journal has `count` such entries, and return them."""
        until(lambda: len(self.journal(event, **fields)) >= count, timeout, self.report)
        return self.journal(event, **fields)

    def report(self):
        logs = "\n".join(process.log()[-3000:] for process in self.processes)
        return f"{self.journal()[-20:]}\n{logs}"

    @contextlib.contextmanager
    def between_writes(self):
        """A process paused inside an SQLite write stops everyone, which is another test."""
        if not self.url.startswith("sqlite"):
            yield
            return
        with open(self.url.removeprefix("sqlite:///") + "-lock", "a") as lock:
            lock_file(lock.fileno(), wait=True)
            yield

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        for process in self.processes:
            process.kill()
            repairs.read(process.log())
        self.app.close()
        print(self.report())  # pytest shows it if the test failed

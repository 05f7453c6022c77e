"""The processes of a run. Each has its own network path, and most have a wrong clock."""

import contextlib
import functools
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from tests.chaos.database import Database
from tests.chaos.journal import Journal
from tests.chaos.rules import LEASE
from tests.support import backends
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.server import alive, binary

WORKERS, PRODUCERS = 4, 2
_SKEWS = ("+300", "-300", "+86400", "-7", None)


@functools.cache
def _faketime():
    """The library, since the `faketime` program would stand between a process and its signals."""
    argv = [binary("faketime", "faketime"), "-m", "-f", "+0", "printenv", "LD_PRELOAD"]
    return subprocess.check_output(argv, text=True).strip()


class Host:
    """A place where one worker or producer runs, and is started again when it has been killed."""

    def __init__(self, stage, launch):
        self._stage, self._launch = stage, launch
        self.proxy = stage.new_proxy()
        self.busy = threading.Lock()  # held by the fault that has this host
        self.process = None

    def start(self):
        stage = self._stage
        env = {"CHAOS_DATABASE": stage.database_url}
        if self.proxy:
            env["TARRY_URL"] = self.proxy.route(stage.backend.url)
            # SQLite has one host, so its clock is the store's.
            if skew := _SKEWS[len(stage.cluster.processes) % len(_SKEWS)]:
                env |= {"LD_PRELOAD": _faketime(), "FAKETIME": skew, "DONT_FAKE_MONOTONIC": "1"}
        with stage.starting:
            self.process = self._launch(env=env)

    def children(self):
        """Those that have run a job."""
        ran = {entry["pid"] for entry in self._stage.journal.read()["start"][-2000:]}
        with contextlib.suppress(psutil.NoSuchProcess):
            return [p for p in self.process.family()[1:] if p.pid in ran and alive(p)]
        return []


class Stage(contextlib.ExitStack):
    def __init__(self, kind, folder):
        super().__init__()
        self.kind, self.folder = kind, Path(folder)
        self.has_server, self.has_sql = kind != "sqlite", kind != "redis"
        self.starting = threading.Lock()
        self.proxies = []

    def set_up(self, module, seed, bulk):
        self.journal = self.enter_context(contextlib.closing(Journal(self.folder)))
        self.backend = self.enter_context(backends.backend(self.kind))
        self.cluster = cluster = Cluster(self.backend.url, "chaos", self.folder)
        self.app = self.enter_context(contextlib.closing(cluster.app))
        self.app.counts()  # creates the schema
        self.database_url = ""
        if self.has_sql:
            with contextlib.closing(Database(self.backend.url)) as database:
                database.create()
            # Never silenced: these connections are the application's, and have no timeout.
            proxy = self.new_proxy()
            self.database_url = proxy.route(self.backend.url) if proxy else self.backend.url

        def worker(env):
            flags = ("--threads", 16, "--grace", 0.2, "--log-level", "warning")
            return cluster.worker(module, *flags, lease=LEASE, env=env)

        def producer(env):
            own_seed = f"{seed}/{len(cluster.processes)}"
            argv = (sys.executable, "-m", "tests.chaos.producer", own_seed, bulk)
            return cluster.start(*argv, env=env)

        self.workers = [Host(self, worker) for _ in range(WORKERS)]
        self.producers = [Host(self, producer) for _ in range(PRODUCERS)]
        self.callback(self.kill_all)
        for host in self.workers + self.producers:
            host.start()

    def new_proxy(self):
        if not self.has_server:
            return None
        self.proxies.append(self.enter_context(Proxy(self.backend.port)))
        return self.proxies[-1]

    def kill_all(self):
        for process in self.cluster.processes:
            process.kill()
            # libfaketime removes these only on a clean exit.
            for name in ("faketime_shm", "sem.faketime_sem"):
                Path(f"/dev/shm/{name}_{process.pid}").unlink(missing_ok=True)

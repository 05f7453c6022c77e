"""The processes of a run. Each has its own network path, and most have a wrong clock."""

import contextlib
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.chaos.database import Database
from tests.chaos.journal import Journal
from tests.chaos.settings import LEASE, REDIS_KINDS
from tests.support import backends
from tests.support.cluster import Cluster, wrong_clock
from tests.support.proxy import Proxy
from tests.support.server import alive

WORKERS, PRODUCERS = 4, 2
_SKEWS = (300, -300, 86400, -7, 0)
# These let faults/capacity.py use up the connections and the space quickly.
_SERVER_SETTINGS = {
    "postgres": ["max_connections=200"],
    "mysql": [
        "innodb-file-per-table=0",
        "innodb-data-file-path=ibdata1:24M:autoextend",
        "innodb-autoextend-increment=4",
        "loose-innodb-log-file-size=16M",
        "skip-log-bin",
    ],
}


def wait_up_to(seconds, condition):
    """Wait for a true value, but raise nothing: the checks report what went wrong."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return value


@contextlib.contextmanager
def one_of(hosts, random, prefer=lambda host: True):
    """Choose a host that no other fault is using, and keep it for this fault."""
    ranked = sorted(random.sample(hosts, len(hosts)), key=lambda host: not prefer(host))
    host = next(host for host in ranked if host.busy.acquire(blocking=False))
    try:
        yield host
    finally:
        host.busy.release()


class Host:
    """A place where one worker or producer runs, and is started again when it has been killed."""

    def __init__(self, system, launch):
        self._system, self._launch = system, launch
        self.proxy = system.new_proxy()
        self.busy = threading.Lock()  # held by the fault that has this host
        self.process = None

    def start(self):
        system = self._system
        env = {"CHAOS_DATABASE": system.database_url}
        if self.proxy:
            env["TARRY_URL"] = self.proxy.route(system.backend.url)
            # SQLite has one host, so its clock is the store's.
            if skew := _SKEWS[len(system.cluster.processes) % len(_SKEWS)]:
                env |= wrong_clock(skew)
        self.process = self._launch(env=env)

    def heartbeat_count(self):
        pid = self.process.pid
        return sum(entry["pid"] == pid for entry in self._system.journal.read()["heartbeat"])

    def children(self):
        """The worker's child processes that have run a job lately."""
        ran = {entry["pid"] for entry in self._system.journal.read()["start"][-2000:]}
        with contextlib.suppress(psutil.NoSuchProcess):
            return [p for p in self.process.family()[1:] if p.pid in ran and alive(p)]
        return []


class System(contextlib.ExitStack):
    def __init__(self, kind, folder):
        super().__init__()
        self.kind, self.folder = kind, Path(folder)
        self.has_server, self.has_sql = kind != "sqlite", kind not in REDIS_KINDS
        self.proxies = []

    def set_up(self, module, seed, rate):
        self.journal = self.enter_context(contextlib.closing(Journal(self.folder)))
        self._start_store()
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
            argv = (sys.executable, "-m", "tests.chaos.producer", own_seed, rate)
            return cluster.start(*argv, env=env)

        self.workers = [Host(self, worker) for _ in range(WORKERS)]
        self.producers = [Host(self, producer) for _ in range(PRODUCERS)]
        self.callback(self.kill_all)
        for host in self.workers + self.producers:
            host.start()

    def _start_store(self):
        self.backend = backends.backend(self.kind, *_SERVER_SETTINGS.get(self.kind, ()))
        # Behind PgBouncer, the server that has the data is another one.
        self.database_server = getattr(self.backend, "server", self.backend)
        if self.kind in ("postgres", "pgbouncer"):
            self.database_server.small_wal_segments = True
        self.enter_context(self.backend)
        if self.has_server:
            self.callback(self._keep_server_logs)

    def _keep_server_logs(self):
        """A server's folder is deleted when it stops, but only its log can explain an outage."""
        servers = getattr(self.backend, "nodes", {self.backend, self.database_server})
        for server in servers:
            (self.folder / f"server-{server.port}.log").write_text(server.log())

    @property
    def redis_nodes(self):
        return getattr(self.backend, "nodes", [self.backend])

    def start_caller(self, *argv):
        """Start one more process with the app, which reaches the server without a proxy."""
        return self.cluster.start(*argv, env={"CHAOS_DATABASE": self.backend.url})

    def worker_of(self, pid):
        """The host on which this child process runs, or None if it has ended."""
        return next((h for h in self.workers if pid in {c.pid for c in h.children()}), None)

    def new_proxy(self):
        if not self.has_server:
            return None
        self.proxies.append(self.enter_context(Proxy.before(self.backend)))
        return self.proxies[-1]

    def has_lost_a_process(self):
        """Whether a process exited by itself. More faults would then hide the cause."""
        processes = [host.process for host in self.workers + self.producers]
        ended = {p.pid for p in processes if p.popen.poll() is not None}
        return bool(ended - {entry["process"] for entry in self.journal.read()["exit_expected"]})

    def kill_all(self):
        for process in self.cluster.processes:
            process.kill()

"""The store runs out of space, or of connections. Both count only if a refusal is seen."""

import contextlib
import re
import resource
import shlex
import sqlite3
import time

import psutil

import tarry
from tests.chaos.database import Database, DatabaseDown
from tests.chaos.settings import LEASE, MAX_WAIT, REDIS_KINDS
from tests.chaos.system import one_of, wait_up_to
from tests.support.server import binary

_MEGABYTE = 1 << 20
_LASTS = LEASE + 1  # long enough for a worker that can't renew its lease to lose it
_NO_SPACE = re.compile(r"could not extend|is full|maxmemory|out of memory|disk I/O error", re.I)
# InnoDB aborts the server if a rollback needs a new page and cannot get one.
ABORTED = "got signal 6"
_NO_CONNECTIONS = {
    "postgres": "too many clients",
    "pgbouncer": "no more connections allowed",
    "mysql": "Too many connections",
    **dict.fromkeys(REDIS_KINDS, "max number of clients"),
}


def fill_store(system, random):
    began = time.monotonic()

    def refusals():
        errors = system.journal.read()["unavailable"]
        return sum(e["time"] > began and bool(_NO_SPACE.search(e["error"])) for e in errors)

    with _SPACE_LIMITS[system.kind](system):
        if system.has_server:
            _use_up_space(system, random)
        time.sleep(_LASTS)
        return int(bool(wait_up_to(2 * LEASE, refusals)))


def _use_up_space(system, random):
    """Enqueue ever smaller jobs, each size until the store refuses one."""
    deadline = time.monotonic() + MAX_WAIT
    for size in (100_000, 3_000, 700):
        try:
            while time.monotonic() < deadline:
                padding = random.randbytes(size).hex()
                job = system.app.send("plain", {"padding": padding}, queue="faults")
                system.journal.note("ack", request=job.id, jobs=[job.id], duplicate=False)
        except tarry.StoreUnavailable as error:
            system.journal.note("unavailable", error=str(error))


@contextlib.contextmanager
def _limit_redis_memory(system):
    """First the memory is nearly full, so that tarry starts to save room. Then it is full."""
    try:
        for fraction_used, seconds in ((0.9, _LASTS), (1.5, 0)):
            for node in system.redis_nodes:
                used = int(node.info()["used_memory"])
                node.ask("CONFIG", "SET", "maxmemory", int(used / fraction_used))
            time.sleep(seconds)
        yield
    finally:
        system.backend.ask("CONFIG", "SET", "maxmemory", 0)


@contextlib.contextmanager
def _limit_server_files(server, size):
    """Make every write fail that would make one of the server's files larger than `size`."""

    def set_limit(limit):
        # As the server's user, because only that user may change the server's limits.
        prlimit = [binary("prlimit", "util-linux"), f"--fsize={limit}:", "--pid"]
        server.run([*prlimit, str(server.process.pid)])  # first, because new children inherit it
        children = [str(child.pid) for child in psutil.Process(server.process.pid).children()]
        # One shell does them all, which is faster. A child may have ended, so errors are ignored.
        server.run(
            ["sh", "-c", f'for pid; do {shlex.join(prlimit)} "$pid"; done; :', "sh", *children]
        )

    set_limit(size)
    try:
        yield
    finally:
        set_limit("unlimited")


def _limit_postgres_files(system):
    # The WAL segments have just this size. So commits work, and tables can't grow past it.
    return _limit_server_files(system.database_server, _MEGABYTE)


@contextlib.contextmanager
def _limit_mysql_files(system):
    server = system.backend
    # This file holds all the tables, and is the server's largest.
    size = (server.path / "data" / "ibdata1").stat().st_size
    aborts = server.log().count(ABORTED)
    with _limit_server_files(server, size):
        yield
    if server.log().count(ABORTED) > aborts:  # restart it, as a service manager would
        server.kill()
        server.start()


@contextlib.contextmanager
def _limit_sqlite_files(system):
    """Limit the file size in every worker and producer, so that none can append to the WAL.

    The limit also applies to the journal and the logs. So the WAL is first made much larger than
    those, and an open read keeps SQLite from starting the WAL again at its beginning.
    """
    path = system.backend.url.removeprefix("sqlite:///")
    size = system.journal.size() + 16 * _MEGABYTE

    def set_limit(limit):
        for host in system.workers + system.producers:
            for _ in range(2):  # the second pass finds a child that started during the first
                for process in host.process.family():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    def connect():
        return contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None))

    with connect() as reader, connect() as writer:
        reader.execute("BEGIN")
        reader.execute("SELECT COUNT(*) FROM bookings").fetchall()
        writer.execute("CREATE TABLE padding AS SELECT zeroblob(?)", [size])
        set_limit(size)
        try:
            yield
        finally:
            set_limit(resource.RLIM_INFINITY)
            writer.execute("DROP TABLE padding")


_SPACE_LIMITS = {
    "sqlite": _limit_sqlite_files,
    "postgres": _limit_postgres_files,
    "pgbouncer": _limit_postgres_files,
    "mysql": _limit_mysql_files,
    **dict.fromkeys(REDIS_KINDS, _limit_redis_memory),
}


def exhaust_connections(system, random):
    """The server accepts no new connection. One worker and one producer lose those they had.

    The other producer keeps its connections, and makes more calls at once than it has connections.
    Those calls must wait for a connection and not fail.
    """
    message, journal = _NO_CONNECTIONS[system.kind], system.journal
    with one_of(system.producers, random) as producer, one_of(system.workers, random) as worker:
        (spared,) = [host.process.pid for host in system.producers if host is not producer]
        began = time.monotonic()

        def by_spared(event):
            return [e for e in journal.read()[event] if e["pid"] == spared and e["time"] > began]

        if not wait_up_to(MAX_WAIT, lambda: by_spared("ack")):  # it has no connection yet
            return 0
        proxies = [producer.proxy, worker.proxy]
        for proxy in proxies:
            proxy.watch_for(message.encode())
        with _no_free_connections(system) as take_free_ones:
            for _ in range(20):  # they may reconnect before their places are taken
                for proxy in [proxy for proxy in proxies if not proxy.saw_reply]:
                    proxy.cut()
                take_free_ones()
                if wait_up_to(0.5, lambda: all(proxy.saw_reply for proxy in proxies)):
                    break
            system.cluster.open(f"burst-{spared}")
            time.sleep(_LASTS)
            had_burst = wait_up_to(MAX_WAIT, lambda: by_spared("burst"))
            errors = [e["error"] for e in by_spared("unavailable") if message in e["error"]]
    journal.note("connections_exhausted", producer=spared, errors=errors)
    return int(bool(had_burst) and any(proxy.saw_reply for proxy in proxies))


@contextlib.contextmanager
def _no_free_connections(system):
    """Yields a function that takes the places of connections that have closed since."""
    with contextlib.ExitStack() as stack:
        if system.kind in REDIS_KINDS:
            for node in system.redis_nodes:
                admin = stack.enter_context(node.client())
                stack.callback(admin.config_set, "maxclients", 10000)
                admin.config_set("maxclients", 1)
            yield lambda: None
            return

        def connect():
            database = stack.enter_context(contextlib.closing(Database(system.backend.url)))
            with database.transaction() as connection:
                return connection

        def take_free_ones():
            with contextlib.suppress(DatabaseDown):
                while True:
                    connect()

        if system.kind == "mysql":  # its lowest limit, so that there are few places to take
            admin = connect().cursor()
            stack.callback(admin.execute, "SET GLOBAL max_connections = 600")
            admin.execute("SET GLOBAL max_connections = 10")
        take_free_ones()
        yield take_free_ones

"""The faults that are over in a moment. Each returns how many times it count."""

import contextlib
import signal
import sqlite3
import time

import psutil

from tests.chaos.settings import LEASE, MAX_WAIT
from tests.chaos.system import Host, wait_up_to


@contextlib.contextmanager
def _one_of(hosts, random, prefer=lambda host: True):
    ranked = sorted(random.sample(hosts, len(hosts)), key=lambda host: not prefer(host))
    host = next(host for host in ranked if host.busy.acquire(blocking=False))
    try:
        yield host
    finally:
        host.busy.release()


def _replace(system, random, hosts, end):
    with _one_of(hosts, random) as host:
        process = host.process
        if process.popen.poll() is not None:  # by itself, which the checker will report
            return 0
        system.journal.note("exit_expected", process=process.pid)
        end(process)
        host.start()
        if hosts is system.workers:  # or a slow machine would soon have none that works
            wait_up_to(MAX_WAIT, host.heartbeat_count)
    return 1


def kill_worker(system, random):
    return _replace(system, random, system.workers, lambda process: process.kill())


def kill_supervisor(system, random):
    return _replace(system, random, system.workers, lambda p: (p.popen.kill(), p.wait()))


def stop_worker(system, random):
    return _replace(system, random, system.workers, lambda process: process.stop())


def kill_producer(system, random):
    return _replace(system, random, system.producers, lambda process: process.kill())


def _with_child(system, random, action):
    with _one_of(system.workers, random, Host.children) as host:
        if children := host.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                action(random.choice(children))
                return 1
    return 0


def kill_child(system, random):
    def kill(child):
        system.journal.note("exit_expected", process=child.pid)
        child.kill()

    return _with_child(system, random, kill)


def pause_child(system, random):
    def pause(child):
        child.send_signal(signal.SIGSTOP)
        time.sleep(random.uniform(0.5, 2))
        child.send_signal(signal.SIGCONT)

    return _with_child(system, random, pause)


def _outage(random):
    """Some outlast a lease."""
    time.sleep(random.choice([0, 0.5, LEASE + 0.5]))


def kill_server(system, random):
    system.backend.kill()
    _outage(random)
    system.backend.start()
    return 1


def lock_database(system, random):
    path = system.backend.url.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        time.sleep(0.5)
        _outage(random)
    return 1


def cut_connections(system, random):
    for proxy in system.proxies:
        proxy.cut()
    return 1


def lose_replies(system, random):
    """The server acts on a request, and the client never hears of it."""
    lost = 0
    for _ in range(5):
        for proxy in system.proxies:
            proxy.lose_reply(random.choice([b"", b"COMMIT" if system.has_sql else b"EVALSHA"]))
        time.sleep(0.2)
        lost += sum(proxy._marker is None for proxy in system.proxies)
    for proxy in system.proxies:
        proxy.lose_reply(None)
    return lost


def silence_producer(system, random):
    with _one_of(system.producers, random) as host:
        host.proxy.silence()
        time.sleep(random.uniform(0.5, 1.5))
        host.proxy.restore()
    return 1


def by_name(system):
    faults = {
        "worker killed with its children": kill_worker,
        "supervisor killed alone": kill_supervisor,
        "worker stopped by SIGTERM": stop_worker,
        "child killed": kill_child,
        "child paused": pause_child,
        "producer killed": kill_producer,
    }
    if not system.has_server:
        return faults | {"database file locked": lock_database}
    return faults | {
        "server killed and restarted": kill_server,
        "all connections cut": cut_connections,
        "reply lost": lose_replies,
        "producer's network silent": silence_producer,
    }

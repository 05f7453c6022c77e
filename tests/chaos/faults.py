"""The faults that are over in a moment. Each returns how many times it struck."""

import contextlib
import signal
import sqlite3
import time

import psutil

from tests.chaos.rules import LEASE, PATIENCE
from tests.chaos.stage import Host, within


@contextlib.contextmanager
def _one_of(hosts, random, prefer=lambda host: True):
    ranked = sorted(random.sample(hosts, len(hosts)), key=lambda host: not prefer(host))
    host = next(host for host in ranked if host.busy.acquire(blocking=False))
    try:
        yield host
    finally:
        host.busy.release()


def _replace(stage, random, hosts, end):
    with _one_of(hosts, random) as host:
        process = host.process
        if process.popen.poll() is not None:  # by itself, which the checker will report
            return 0
        stage.journal.note("doomed", victim=process.pid)
        end(process)
        host.start()
        if hosts is stage.workers:  # or a slow machine would soon have none that works
            within(PATIENCE, host.beats)
    return 1


def kill_worker(stage, random):
    return _replace(stage, random, stage.workers, lambda process: process.kill())


def kill_supervisor(stage, random):
    return _replace(stage, random, stage.workers, lambda p: (p.popen.kill(), p.wait()))


def stop_worker(stage, random):
    return _replace(stage, random, stage.workers, lambda process: process.stop())


def kill_producer(stage, random):
    return _replace(stage, random, stage.producers, lambda process: process.kill())


def _strike_child(stage, random, strike):
    with _one_of(stage.workers, random, Host.children) as host:
        if children := host.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                strike(random.choice(children))
                return 1
    return 0


def kill_child(stage, random):
    def kill(child):
        stage.journal.note("doomed", victim=child.pid)
        child.kill()

    return _strike_child(stage, random, kill)


def pause_child(stage, random):
    def pause(child):
        child.send_signal(signal.SIGSTOP)
        time.sleep(random.uniform(0.5, 2))
        child.send_signal(signal.SIGCONT)

    return _strike_child(stage, random, pause)


def _outage(random):
    """Some outlast a lease."""
    time.sleep(random.choice([0, 0.5, LEASE + 0.5]))


def kill_server(stage, random):
    stage.backend.kill()
    _outage(random)
    stage.backend.start()
    return 1


def lock_database(stage, random):
    path = stage.backend.url.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        time.sleep(0.5)
        _outage(random)
    return 1


def cut_connections(stage, random):
    for proxy in stage.proxies:
        proxy.cut()
    return 1


def lose_replies(stage, random):
    """The server acts on a request, and the client never hears of it."""
    lost = 0
    for _ in range(5):
        for proxy in stage.proxies:
            proxy.lose_reply(random.choice([b"", b"COMMIT" if stage.has_sql else b"EVALSHA"]))
        time.sleep(0.2)
        lost += sum(proxy._marker is None for proxy in stage.proxies)
    for proxy in stage.proxies:
        proxy.lose_reply(None)
    return lost


def silence_producer(stage, random):
    with _one_of(stage.producers, random) as host:
        host.proxy.silence()
        time.sleep(random.uniform(0.5, 1.5))
        host.proxy.restore()
    return 1


def deck(stage):
    faults = {
        "worker killed with its children": kill_worker,
        "supervisor killed alone": kill_supervisor,
        "worker stopped by SIGTERM": stop_worker,
        "child killed": kill_child,
        "child paused": pause_child,
        "producer killed": kill_producer,
    }
    if not stage.has_server:
        return faults | {"database file locked": lock_database}
    return faults | {
        "server killed and restarted": kill_server,
        "all connections cut": cut_connections,
        "reply lost": lose_replies,
        "producer's network silent": silence_producer,
    }

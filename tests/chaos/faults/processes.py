"""Faults that kill, stop or pause a process, or lock the database file."""

import contextlib
import signal
import sqlite3
import time

import psutil

from tests.chaos.settings import LEASE, MAX_WAIT
from tests.chaos.system import Host, one_of, wait_up_to


def _replace(system, random, hosts, end):
    with one_of(hosts, random) as host:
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
    with one_of(system.workers, random, Host.children) as host:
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
    """Some outages are longer than a lease."""
    time.sleep(random.choice([0, 0.5, LEASE + 0.5]))


def kill_server(system, random):
    system.backend.kill()
    _outage(random)
    system.backend.start()
    return 1


def kill_primary(system, random):
    node = random.choice(system.redis_nodes)
    node.kill()
    _outage(random)
    node.start()
    system.backend.wait_until_ready()
    return 1


def lock_database(system, random):
    path = system.backend.url.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        time.sleep(0.5)
        _outage(random)
    return 1

"""One chaos run: inject faults while the producers work, let the jobs finish, and check them."""

import contextlib
import math
import re
import time

from tests.chaos.database import TABLES, Database
from tests.chaos.history import History, final_state, final_timeline
from tests.chaos.injector import Injector
from tests.chaos.report import Report
from tests.chaos.settings import CONCURRENCY, STALLED, TENANTS
from tests.chaos.system import PRODUCERS, WORKERS, System, wait_up_to
from tests.support.waiting import until

_JOBS_A_SECOND = 2000
_SHORTEST = 10  # seconds over which a small run's jobs are spread
_UNFINISHED = ("waiting", "scheduled", "ready", "running")


def run(kind, jobs, seed, folder, fencing=True, only=()):
    started = time.monotonic()
    rate = min(jobs / _SHORTEST, _JOBS_A_SECOND) / PRODUCERS
    module = "tests.chaos.worker" if fencing else "tests.chaos.unfenced"
    with System(kind, folder) as system:
        system.set_up(module, seed, rate)
        journal = system.journal
        until(
            lambda: len({e["pid"] for e in journal.read()["heartbeat"]}) == WORKERS,
            120,
            _logs(system),
        )
        until(lambda: _ticks(system), 120, _logs(system))
        injected = Injector(system, jobs, seed, only).run()
        _finish_jobs(system)
        _probe_limits(system)
        _record_final_state(system)
        history = History(journal.read())
    if system.has_server:
        true = _clock()
        skewed = {e["pid"] for e in history.events["heartbeat"] if abs(e["clock"] - true) > 5}
        injected["worker with a wrong clock"] = len(skewed)
    return Report(injected, history, kind, time.monotonic() - started, all_faults=not only)


def _logs(system):
    return lambda: "\n".join(process.log()[-3000:] for process in system.cluster.processes)


def _finish_jobs(system):
    system.cluster.open("stop_producing")
    for host in system.producers:
        if host.process.wait() == 0:
            system.journal.note("exit_expected", process=host.process.pid)
    last = int(time.time())
    wait_up_to(STALLED, lambda: max(_ticks(system)) >= last)
    system.journal.note("tick_range", first=int(min(_ticks(system))), last=last, clock=_clock())
    system.app.schedules.pause("tick")
    _drain(system)


def _ticks(system):
    return [e["facts"]["tick"] for e in system.journal.read()["start"] if e["task"] == "tick"]


def _clock():
    """What to add to the journal's times to get the store's."""
    return time.time() - time.monotonic()


def _unfinished(app):
    """A job that is unwinding has ended, but its undos are still to come."""
    unwinding = len(app._core.store.scan("unwind/", 100))
    return unwinding + sum(n.get(s, 0) for n in app.counts().values() for s in _UNFINISHED)


def _drain(system):
    fewest, since = math.inf, 0
    while left := _unfinished(system.app):
        if left < fewest:
            fewest, since = left, time.monotonic()
        elif time.monotonic() - since > STALLED:
            return
        time.sleep(0.2)


def _probe_limits(system):
    """With nothing left to run, every unique key and every slot of a limit must be free."""
    app, journal = system.app, system.journal
    seen = len(journal.read()["start"])
    for tenant in TENANTS * CONCURRENCY:
        app.send("limited", {"tenant": tenant, "gate": "probed"})

    def inside():
        starts = journal.read()["start"][seen:]
        return {e["job"]: e["facts"]["tenant"] for e in starts if e["facts"].get("gate")}

    wait_up_to(STALLED, lambda: len(inside()) == len(TENANTS) * CONCURRENCY)
    for tenant in TENANTS:
        journal.note("free_slots", tenant=tenant, free=list(inside().values()).count(tenant))
    system.cluster.open("probed")
    app.send("try_keys")  # by a job, since only a process that knows a task can make its key
    _drain(system)


def _record_final_state(system):
    """Add to the journal how things stand at the end."""
    note = system.journal.note
    for process in system.cluster.processes:
        if process.popen.poll() is not None:
            tail = f"{process.log()[-2000:]}(status {process.popen.returncode})"
            note("exit", process=process.pid, log=tail)
    system.kill_all()
    for process in system.cluster.processes:
        for text in re.findall(r".*\n.*Traceback \(most(?:.*\n){1,40}", process.log()):
            if "failed its last attempt" not in text:
                note("unexpected_error", text=text)
        for text in re.findall(r"^\S+ \S+ WARNING (Repaired.*)", process.log(), re.MULTILINE):
            note("repair", text=text)
    for job in system.app.jobs(tag="rated"):
        note("tagged", job=job.id, log=[line.message for line in system.app.job(job.id).logs()])
    for job in system.app.jobs():
        note("stored", **final_state(job))
        if job.task == "order":
            note("timeline", order=job.id, **final_timeline(system.app.job(job.id)))
    if system.has_sql:
        with contextlib.closing(Database(system.backend.url)) as database:
            for table in TABLES:
                for row in database.rows(table):
                    note(table, **row)

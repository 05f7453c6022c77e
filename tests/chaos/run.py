"""One chaos run: faults while the producers work, then calm, then the evidence."""

import contextlib
import math
import re
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from random import Random

from tests.chaos import faults
from tests.chaos.database import TABLES, Database
from tests.chaos.history import History
from tests.chaos.report import Report
from tests.chaos.settings import CONCURRENCY, TENANTS
from tests.chaos.system import PRODUCERS, WORKERS, System, wait_up_to
from tests.chaos.takeovers import Takeovers
from tests.support.waiting import until

_JOBS_A_SECOND = 2000
_SHORTEST = 10  # seconds over which a small run's jobs are spread
_STALLED = 60  # seconds without progress, after which what is left counts as stuck
_UNFINISHED = ("waiting", "scheduled", "ready", "running")


def run(kind, jobs, seed, folder, fencing=True):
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
        injected = _Storm(system, jobs, seed).rage()
        _finish_jobs(system)
        _probe_limits(system)
        _record_final_state(system)
        history = History(journal.read())
    if system.has_server:
        true = _clock()
        skewed = {e["pid"] for e in history.events["heartbeat"] if abs(e["clock"] - true) > 5}
        injected["worker with a wrong clock"] = len(skewed)
    return Report(injected, history, system.has_sql, time.monotonic() - started)


def _logs(system):
    return lambda: "\n".join(process.log()[-3000:] for process in system.cluster.processes)


class _Storm:
    """Two decks of faults, played side by side until all have count and the jobs are in."""

    def __init__(self, system, jobs, seed):
        self._system, self._jobs, self._seed = system, jobs, seed
        self._takeovers = Takeovers(system)
        self._decks = [faults.by_name(system), self._takeovers.by_name()]
        self._injected = Counter({name: 0 for deck in self._decks for name in deck})
        self._over = threading.Event()

    def rage(self):
        with ThreadPoolExecutor() as pool:
            lanes = [pool.submit(self._play, deck) for deck in self._decks]
            try:
                best, since = None, 0
                while not wait(lanes, 0.2, FIRST_EXCEPTION).done and any(left := self._left()):
                    if self._system.has_lost_a_process():
                        break
                    if left != best:
                        best, since = left, time.monotonic()
                    elif time.monotonic() - since > 3 * _STALLED:
                        self._system.journal.note(
                            "unexpected_error", text=f"the run stalled at {left}"
                        )
                        break
            finally:
                self._over.set()
            for lane in lanes:
                lane.result()
        return dict(self._injected)

    def _left(self):
        return self._jobs_left(), self._unplayed(self._injected), len(self._takeovers.pending)

    def _jobs_left(self):
        acks = self._system.journal.read()["ack"]
        return max(self._jobs - sum(len(e["jobs"]) for e in acks if not e["duplicate"]), 0)

    def _unplayed(self, names):
        return [name for name in names if not self._injected[name]]

    def _play(self, deck):
        random = Random(f"{self._seed}/{min(deck)}")
        while not self._over.is_set():
            # Once the jobs are in, only what is missing is played, or the decks could starve
            # each other: after every outage a takeover has to wait a whole lease again.
            wanted = self._jobs_left() or (self._takeovers.pending and deck is self._decks[1])
            names = self._unplayed(deck) or (list(deck) if wanted else [])
            for name in random.sample(names, len(names)):
                if self._over.wait(random.uniform(0.1, 0.7)):
                    return
                began = time.monotonic()
                count = deck[name](self._system, random)
                self._system.journal.note("fault", name=name, began=began, count=count)
                self._injected[name] += count
            self._over.wait(0.2)


def _finish_jobs(system):
    system.cluster.open("stop_producing")
    for host in system.producers:
        if host.process.wait() == 0:
            system.journal.note("exit_expected", process=host.process.pid)
    last = int(time.time())
    wait_up_to(_STALLED, lambda: max(_ticks(system)) >= last)
    system.journal.note("tick_range", first=int(min(_ticks(system))), last=last, clock=_clock())
    system.app.schedules.pause("tick")
    _drain(system)


def _ticks(system):
    return [e["facts"]["tick"] for e in system.journal.read()["start"] if e["task"] == "tick"]


def _clock():
    """What to add to the journal's times to get the store's."""
    return time.time() - time.monotonic()


def _drain(system):
    fewest, since = math.inf, 0
    while left := sum(n.get(s, 0) for n in system.app.counts().values() for s in _UNFINISHED):
        if left < fewest:
            fewest, since = left, time.monotonic()
        elif time.monotonic() - since > _STALLED:
            return
        time.sleep(0.2)


def _probe_limits(system):
    """With nothing left to run, every unique key and every place under a limit must be free."""
    app, journal = system.app, system.journal
    seen = len(journal.read()["start"])
    for tenant in TENANTS * CONCURRENCY:
        app.send("limited", {"tenant": tenant, "gate": "probed"})

    def inside():
        starts = journal.read()["start"][seen:]
        return {e["job"]: e["facts"]["tenant"] for e in starts if e["facts"].get("gate")}

    wait_up_to(_STALLED, lambda: len(inside()) == len(TENANTS) * CONCURRENCY)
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
            if "failed for good" not in text:
                note("unexpected_error", text=text)
    for job in system.app.jobs():
        note(
            "stored",
            job=job.id,
            task=job.task,
            request=job.owner,
            state=job.state,
            result=job.result,
            progress=job.progress and job.progress.message,
            errors=[(error.type, error.message) for error in job.errors],
        )
    if system.has_sql:
        with contextlib.closing(Database(system.backend.url)) as database:
            for table in TABLES:
                for row in database.rows(table):
                    note(table, **row)

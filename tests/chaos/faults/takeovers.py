"""Faults that last until a worker has lost its jobs, and then let its old runs write.

Only fencing refuses a stale write that arrives while the new owner is still running. Random faults
would rarely cause that timing, so these faults arrange it.
"""

import contextlib
from collections import Counter
from datetime import UTC, datetime, timedelta

import tarry
from tests.chaos.journal import new_name
from tests.chaos.settings import MAX_WAIT
from tests.chaos.system import wait_up_to

# The task, and its arguments besides the takeover's name.
_JOBS = [
    ("late_writer", {"ending": "result"}),
    ("late_writer", {"ending": "failure"}),
    ("late_writer", {"ending": "completion"}),
    ("lock_holder", {}),
    ("cache_loader", {"by": "key"}),
    ("cache_loader", {"by": "tag"}),
]
_WROTE = (None, "Abort", "LeaseLost")  # how a run ends if no outage kept it from writing


@contextlib.contextmanager
def _paused(host):
    host.process.pause()
    try:
        yield
    finally:
        host.process.resume()


@contextlib.contextmanager
def _silenced(host):
    host.proxy.silence()
    try:
        yield
    finally:
        host.proxy.restore()


class Takeovers:
    def __init__(self, system):
        self._system = system
        self.pending = set(range(len(_JOBS)))  # the jobs that have made no late write yet

    def by_name(self):
        faults = {"worker paused past its lease": lambda *_: self._inject(_paused)}
        if self._system.has_server:
            faults["worker's network silent past its lease"] = lambda *_: self._inject(_silenced)
        return faults

    def _inject(self, fault):
        takeover = new_name()
        try:
            return self._take_over(takeover, fault)
        except tarry.StoreUnavailable:
            return 0
        finally:
            self._system.cluster.open(takeover)

    def _take_over(self, takeover, fault):
        # Due together, so that one claim tends to take them all.
        system, at = self._system, datetime.now(UTC) + timedelta(seconds=0.3)
        jobs = [
            system.app.send(task, {"takeover": takeover, **args}, queue="faults", at=at).id
            for task, args in _JOBS
        ]

        def latest():
            return {
                e["job"]: e
                for e in system.journal.read()["awaiting_takeover"]
                if e["takeover"] == takeover
            }

        wait_up_to(MAX_WAIT, lambda: len(latest()) == len(jobs))
        hosts = {child.pid: host for host in system.workers for child in host.children()}
        runs = [run for run in latest().values() if run["pid"] in hosts]
        score = Counter()
        for run in runs:
            score[hosts[run["pid"]]] += 10 if jobs.index(run["job"]) in self.pending else 1
        if not score:
            return 0
        host = max(score, key=score.get)
        with host.busy:
            children = {child.pid for child in host.children()}
            old = [run for run in runs if run["pid"] in children]

            def lost():
                now = latest()
                return [run for run in old if now[run["job"]]["pid"] not in children]

            with fault(host):
                wait_up_to(MAX_WAIT, lambda: len(lost()) == len(old))
            return self._let_write(host, lost(), jobs)

    def _let_write(self, host, stale, jobs):
        journal, names = self._system.journal, {run["run"] for run in stale}
        seen = len(journal.read()["end"])

        def ended():
            return {e["run"]: e["error"] for e in journal.read()["end"][seen:] if e["run"] in names}

        for name in names:
            self._system.cluster.open(name)
        wait_up_to(MAX_WAIT, lambda: ended().keys() == names or not host.children())
        # By its second heartbeat the worker is back, and has sent those runs' outcomes.
        enough = host.heartbeat_count() + 2
        wait_up_to(MAX_WAIT, lambda: host.heartbeat_count() >= enough)
        wrote = [name for name, error in ended().items() if error in _WROTE]
        self.pending -= {jobs.index(run["job"]) for run in stale if run["run"] in wrote}
        return int(bool(wrote))

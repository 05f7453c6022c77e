"""Faults that last until a worker has lost its jobs, and then let its old runs write.

Left to chance, a stale write would rarely land while the new owner is still running, which is the
only time that fencing alone refuses it.
"""

import contextlib
from collections import Counter
from datetime import UTC, datetime, timedelta

import tarry
from tests.chaos.journal import new_name
from tests.chaos.rules import PATIENCE
from tests.chaos.stage import within

# The task, and its arguments besides the contest's name.
_CONTESTANTS = [
    ("contested", {"ending": "result"}),
    ("contested", {"ending": "failure"}),
    ("contested", {"ending": "completion"}),
    ("lock_contestant", {}),
    ("cache_contestant", {"by": "key"}),
    ("cache_contestant", {"by": "tag"}),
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
    def __init__(self, stage):
        self._stage = stage
        self.owed = set(range(len(_CONTESTANTS)))  # those that have not been superseded yet

    def deck(self):
        faults = {"worker paused past its lease": lambda *_: self._strike(_paused)}
        if self._stage.has_server:
            faults["worker's network silent past its lease"] = lambda *_: self._strike(_silenced)
        return faults

    def _strike(self, fault):
        contest = new_name()
        try:
            return self._contest(contest, fault)
        except tarry.StoreUnavailable:
            return 0
        finally:
            self._stage.cluster.open(contest)

    def _contest(self, contest, fault):
        # Due together, so that one claim tends to take them all.
        stage, at = self._stage, datetime.now(UTC) + timedelta(seconds=0.3)
        jobs = [
            stage.app.send(task, {"contest": contest, **args}, queue="contest", at=at).id
            for task, args in _CONTESTANTS
        ]

        def latest():
            return {e["job"]: e for e in stage.journal.read()["contend"] if e["contest"] == contest}

        within(PATIENCE, lambda: len(latest()) == len(jobs))
        hosts = {child.pid: host for host in stage.workers for child in host.children()}
        runs = [run for run in latest().values() if run["pid"] in hosts]
        worth = Counter()
        for run in runs:
            worth[hosts[run["pid"]]] += 10 if jobs.index(run["job"]) in self.owed else 1
        if not worth:
            return 0
        host = max(worth, key=worth.get)
        with host.busy:
            children = {child.pid for child in host.children()}
            old = [run for run in runs if run["pid"] in children]

            def lost():
                now = latest()
                return [run for run in old if now[run["job"]]["pid"] not in children]

            with fault(host):
                within(PATIENCE, lambda: len(lost()) == len(old))
            return self._let_write(host, lost(), jobs)

    def _let_write(self, host, stale, jobs):
        journal, names = self._stage.journal, {run["run"] for run in stale}
        seen = len(journal.read()["end"])

        def ended():
            return {e["run"]: e["error"] for e in journal.read()["end"][seen:] if e["run"] in names}

        for name in names:
            self._stage.cluster.open(name)
        within(PATIENCE, lambda: ended().keys() == names or not host.children())
        # By its second heartbeat the worker is back, and has sent those runs' outcomes.
        enough = host.beats() + 2
        within(PATIENCE, lambda: host.beats() >= enough)
        wrote = [name for name, error in ended().items() if error in _WROTE]
        self.owed -= {jobs.index(run["job"]) for run in stale if run["run"] in wrote}
        return int(bool(wrote))

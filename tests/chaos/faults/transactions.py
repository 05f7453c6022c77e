"""A caller keeps a transaction open that holds a running job, and the unique key of another."""

import contextlib
import sys
import time

import tarry
from tests.chaos.journal import new_name
from tests.chaos.settings import LEASE, MAX_WAIT, TIMEOUT
from tests.chaos.system import wait_up_to

_OPEN_FOR = 2 * LEASE  # at least. That is longer than every timeout.
# A worker stores these two kinds of outcome in different ways, and either could be blocked.
_KINDS = {"plain": {"plain"}, "limited or unique": {"limited", "unique_job"}}


def hold_and_commit(system, random):
    return _hold(system, "commit")


def hold_and_roll_back(system, random):
    return _hold(system, "rollback")


def _hold(system, ending):
    name, journal = new_name(), system.journal
    caller = system.start_caller(sys.executable, "-m", "tests.chaos.caller", name, ending)

    try:
        was_held = _check_while_open(system, name, caller)
    finally:
        for gate in (f"{name}-begin", name, f"{name}-end"):
            system.cluster.open(gate)
        if caller.wait() == 0:
            journal.note("exit_expected", process=caller.pid)
    return int(was_held and any(e["name"] == name for e in journal.read()["transaction_ended"]))


def _check_while_open(system, name, caller):
    """Let the jobs end while the transaction holds them. Return False if that did not happen."""
    journal = system.journal

    def wait_for(count, event, condition):
        def find():
            found = list(filter(condition, journal.read()[event]))
            return found if len(found) >= count else []

        wait_up_to(MAX_WAIT, lambda: find() or caller.popen.poll() is not None)
        return find()

    starts = wait_for(2, "start", lambda e: e["facts"].get("gate") == name)
    hosts = {system.worker_of(start["pid"]) for start in starts}
    if not starts or None in hosts:
        return False
    with contextlib.ExitStack() as stack:
        for host in hosts:
            stack.enter_context(host.busy)  # no other fault may delay these workers' outcomes
        system.cluster.open(f"{name}-begin")
        if not wait_for(1, "transaction_open", lambda e: e["name"] == name):
            return False
        if any(_was_claimed_again(journal, start) for start in starts):
            return False
        system.cluster.open(name)
        runs = {start["run"] for start in starts}
        if not (ends := wait_for(len(runs), "end", lambda e: e["run"] in runs)):
            return False
        time.sleep(_OPEN_FOR)
        if system.has_server:  # on SQLite a transaction blocks all writes, as documented
            for start in starts:
                _record_other_outcomes(system, start, since=ends[-1]["time"] + TIMEOUT)
    return True


def _was_claimed_again(journal, start):
    claims = [e for e in journal.read()["claim"] if start["job"] in e["jobs"]]
    return claims[-1]["token"] != start["token"]


def _record_other_outcomes(system, held, since):
    """Journal whether the held job's worker stores the outcomes of jobs that it starts later."""

    def has_stored(tasks):
        events = system.journal.read()
        worker = next(e["pid"] for e in events["claim"] if e["token"] == held["token"])
        tokens = {e["token"] for e in events["claim"] if e["pid"] == worker and e["asked"] > since}
        runs = [e for e in events["start"] if e["token"] in tokens and e["task"] in tasks]
        for run in runs[:20]:
            with contextlib.suppress(tarry.StoreUnavailable):
                status = system.app.job(run["job"]).status()
                if status.state == "succeeded" and status.result == run["run"]:
                    return True
        return False

    for kind, tasks in _KINDS.items():
        stored = wait_up_to(MAX_WAIT, lambda tasks=tasks: has_stored(tasks))
        system.journal.note("flow", held=held["job"], kind=kind, stored=stored)

"""Each check passes a valid journal, and reports one that has been corrupted."""

import contextlib

import pytest

from tests.chaos.checks import CHECKS
from tests.chaos.journal import Journal
from tests.chaos.report import Report
from tests.chaos.sample import sample

pytestmark = pytest.mark.logic


def edit(event, where, **changes):
    return lambda j: j.find(event, **where).update(changes)


def stored(job, **changes):
    return edit("stored", {"job": job}, **changes)


def drop(event, **where):
    return lambda j: j.drop(event, **where)


CORRUPTIONS = {
    "an acknowledged job is stored": [drop("stored", job="plain1"), drop("stored", job="tick1")],
    "an enqueue stores all its jobs or none": [
        lambda j: (j.drop("ack", request="pair"), j.drop("stored", job="plain1")),
        lambda j: j.store("twin", "plain", "pair"),
        edit("ack", {"request": "second"}, duplicate=True),
    ],
    "a job ends as its runs did": [
        stored("plain1", state="running"),
        stored("plain1", state="cancelled"),
        stored("plain1", result="plain2"),
        stored("plain1", state="failed", errors=[("Crashed", "killed")]),
        stored("plain1", state="failed", errors=[("Abort", "plain1")]),
        edit("end", {"run": "plain1"}, error="PlannedError"),
        drop("end", run="plain1"),
    ],
    "a success keeps its last progress": [stored("rated0", progress=None)],
    "a success keeps its tags and its log": [
        drop("tagged", job="rated0"),
        edit("tagged", {"job": "rated0"}, log=[]),
        edit("tagged", {"job": "rated0"}, log=["rated0"] * 2),
    ],
    "a job runs again only for a reason": [
        lambda j: j.run("again", "plain1", "plain", 5, 6),
        edit("end", {"run": "first try"}, error="CancelledError"),
        lambda j: j.note("start", 5, run="b", job="plain1", task="plain", token="plain1", facts={}),
        lambda j: [j.note("heartbeat", n + 0.01, 2, asked=n) for n in range(11, 20)],
    ],
    "ordered jobs keep their order": [edit("end", {"run": "event1"}, time=3.5)],
    "a group fits its size": [edit("start", {"run": "item0"}, facts={"group": "first"})],
    "a delayed job doesn't start early": [edit("start", {"run": "delayed"}, time=1.9)],
    "a stale result is refused": [stored("result", result="old result")],
    "a stale failure is refused": [stored("failure", errors=[("Abort", "old failure")])],
    "stale progress is refused": [stored("result", progress="old result")],
    "a stale step is refused": [lambda j: j.step("old result", 15, "late", "old result")],
    "a stale completion is refused": [
        lambda j: j.note("effects", job="completion", run="old completion")
    ],
    "an effect appears exactly once": [
        drop("effects", job="effect"),
        lambda j: j.note("effects", job="effect", run="effect"),
        stored("effect", state="cancelled"),
    ],
    "a job commits with its producer's data": [drop("bookings"), drop("stored", job="effect")],
    "other jobs finish while a transaction is open": [edit("flow", {}, stored=False)],
    "open connections serve when no more are allowed": [
        edit("connections_exhausted", {}, errors=["too many clients"])
    ],
    "a full concurrency limit holds": [
        lambda j: j.job("third", "limited", 21.5, 24, tenant="north"),
        lambda j: [j.note("heartbeat", n + 0.01, 2, asked=n) for n in range(11, 30)],
    ],
    "a rate limit holds": [lambda j: j.job("fourth", "rated", 1.3, 2, tenant="north")],
    "a unique key has one job at a time": [edit("ack", {"request": "second"}, time=1.5)],
    "a job with a key and on_crash=fail starts once": [
        lambda j: j.job("charge2", "charge", 3, 4, order="a")
    ],
    "no key stays stuck": [edit("free_slots", {}, free=1), edit("key", {}, free=False)],
    "a dependant runs after its upstream jobs": [
        edit("start", {"run": "tail"}, time=1.5),
        edit("upstream", {}, results=["another"]),
        stored("head", state="failed", errors=[("Abort", "head")]),
        stored("tail", state="cancelled"),
    ],
    "a batch's callback runs once, when due": [
        lambda j: j.job("twin", "then", 5, 6, "batch"),
        lambda j: j.job("unneeded", "catch", 5, 6, "batch"),
        drop("stored", job="always"),
        edit("start", {"run": "then"}, time=1.5),
        stored("member", state="failed", errors=[("Abort", "member")]),
    ],
    "a finished step doesn't run again": [
        lambda j: j.step("steps", 3.6, "render"),
        edit("stepped", {"run": "steps"}, value="another"),
    ],
    "a workflow's finished step is undone once, when due": [
        drop("refund", key="k"),
        lambda j: j.note("refund", job="second refund", key="k"),
        lambda j: j.note("charge", order="order", key="other"),
        stored("order", state="succeeded"),
    ],
    "a signal is neither lost nor taken twice": [
        edit("timeline", {}, kept=0),
        edit("timeline", {}, signals=[1, 1]),
    ],
    "a workflow has one set of children": [lambda j: j.job("w", "parcel", 2, 3, order="order")],
    "a cron tick has exactly one job": [
        lambda j: (j.drop("start", run="tick2"), j.drop("end", run="tick2")),
        lambda j: j.job("twin", "tick", 5, 6, tick=1002.0),
        edit("start", {"run": "tick3"}, time=2.5),
    ],
    "a lock's token is above the last": [
        edit("lock", {"token": 6}, token=4),
        edit("lock", {"token": 6}, token=5),
    ],
    "a lock has one live holder": [edit("held", {"asked": 6}, held=True)],
    "a cached read sees an invalidation in time": [
        edit("read", {"asked": 11.1}, version=1),
        edit("read", {"asked": 10.5}, pid=7),
    ],
    "a strict read sees an invalidation at once": [edit("read", {"by": "strict"}, version=1)],
    "a late load doesn't undo an invalidation": [edit("read", {"by": "slow_load"}, version=1)],
    "no process dies or raises unexpectedly": [
        drop("exit_expected"),
        lambda j: j.note("unexpected_error", text="Traceback"),
    ],
}


def report(journal, injected=1):
    return Report({"worker killed": injected}, journal.history(), "postgres", seconds=1)


def test_a_valid_journal_is_clean_and_gives_every_check_something_to_do():
    assert report(sample()).clean, report(sample())
    assert CORRUPTIONS.keys() == CHECKS.keys()


@pytest.mark.parametrize(
    ("check", "corrupt"), [(check, one) for check, some in CORRUPTIONS.items() for one in some]
)
def test_a_corrupted_journal_is_reported(check, corrupt):
    journal = sample()
    corrupt(journal)

    found = report(journal)

    assert check in found.violations
    assert not found.clean
    assert found.violations[check][0] in str(found)


def test_a_fault_or_check_that_never_occurred_fails_the_run():
    journal = sample()
    del journal.events["lock"]

    found = report(journal, injected=0)

    assert not found.violations
    assert not found.clean
    assert "NEVER OCCURRED: worker killed" in str(found)
    assert "NEVER OCCURRED: a lock has one live holder" in str(found)


def test_repairs_are_counted_and_do_not_fail_the_run():
    journal = sample()
    journal.note("repair", text="Repaired: job 1 was claimed, but no process held it")
    journal.note("repair", text="Repaired 55 more")

    assert report(journal).clean
    assert " 56  logged by the workers" in str(report(journal))


def test_a_line_torn_by_a_kill_costs_no_other_line(tmp_path):
    with contextlib.closing(Journal(tmp_path)) as journal:
        journal.note("heartbeat", number=1)
        with open(next(tmp_path.iterdir()), "a") as file:
            file.write('\n{"event": "heartbeat", "num')
        assert len(journal.read()["heartbeat"]) == 1
        journal.note("heartbeat", number=2)

        assert [entry["number"] for entry in journal.read()["heartbeat"]] == [1, 2]

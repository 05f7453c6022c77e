"""No enqueue is lost, and no job runs in both stores, whatever still uses the old one."""

import pytest

import tarry
from tarry._copying import ledger
from tarry._jobs.state.pruning import prune
from tarry.testing import Clock, drain
from tests.copying.helpers import copy, everything, store_of, whenever
from tests.support.waiting import until

pytestmark = pytest.mark.logic


@pytest.fixture
def ran(app, other):
    ran = []
    for each in (app, other):
        each.task(lambda text: ran.append(text), name="note")
        each.task(lambda text, patient: ran.append(text), name="event", ordered="patient")
        each.task(lambda text: ran.append(text), name="limited", concurrency=1)
        each.task(lambda: tarry.current().receive("approval", type=str), name="waits")
    return ran


def note(app, text, **options):
    return app.send("note", {"text": text}, **options)


def refuses_workers(app, words):
    with pytest.raises(tarry.ConfigError, match=words), app.worker():
        pass
    assert drain(app) == []  # it knows no marks, like a worker of the first release


def test_during_a_copy_no_worker_runs_anything_and_afterwards_only_the_targets(app, other, ran):
    note(app, "once")

    def try_both():
        refuses_workers(app, "are moving to")
        refuses_workers(other, "does not yet hold all")
        ran.append("tried")

    copy(app, other, whenever("Counting", try_both))

    refuses_workers(app, "have moved to .*tarry reopen")
    with other.worker():
        until(lambda: ran == ["tried", "once"])


def test_what_changes_during_the_copy_is_copied_too(app, other, ran):
    cancelled, waits = note(app, "cancelled"), app.send("waits")

    def produce():
        note(app, "late", key="late", queue="a new queue")
        cancelled.cancel()
        waits.signal("approval", "yes")

    result, _ = copy(app, other, whenever("Copying jobs", produce, times=1))

    assert result.is_open
    assert everything(other) == everything(app)
    drain(app), drain(other)
    assert (ran, other.job(waits.id).result(0)) == (["late"], "yes")


@pytest.mark.parametrize("change", ["a debounced call", "a signal", "a pause", "run_now"])
def test_a_change_that_keeps_the_counts_is_noticed(app, other, ran, change):
    debounced = app.task(
        lambda text: None, name="debounced", debounce=tarry.Debounce(60, max_wait=60)
    )
    debounced.enqueue("first")
    waits, later = app.send("waits"), note(app, "later", delay=60)
    action = {
        "a debounced call": lambda: debounced.enqueue("second"),
        "a signal": lambda: waits.signal("approval", "yes"),
        "a pause": app.queue("default").pause,
        "run_now": later.run_now,
    }[change]
    before = everything(app)

    assert copy(app, other, whenever("Copying jobs", action, times=1, at_end=True))[0].is_open
    assert everything(other) == everything(app) != before


def test_an_enqueue_during_the_last_reading_is_noticed(app, other, ran):
    note(app, "first")
    copy(app, other, whenever("Checking jobs", lambda: note(app, "late"), times=1))
    drain(other)
    assert ran == ["first", "late"]


@pytest.mark.integration
def test_producers_can_move_over_one_by_one_while_they_enqueue(app, other, ran):
    sent = []

    def produce(to):
        sent.append(f"job {len(sent)}")
        note(to, sent[-1], key=sent[-1])

    produce(app)
    result, _ = copy(app, other, whenever("Listing jobs", lambda: produce(app)))
    assert (result.is_quiet, result.is_open) == (False, False)
    refuses_workers(other, "does not yet hold all")

    for to in (other, app, other, app):
        produce(to)
    result, conflicts = copy(app, other)

    assert (result.is_open, conflicts) == (True, [])
    drain(app), drain(other)
    assert sorted(ran) == sorted(sent)


@pytest.mark.integration
def test_a_forgotten_producers_jobs_come_over_later_and_nothing_runs_again(app, other, ran):
    other.task(lambda: ran.append("pruned"), name="pruned", keep=0)
    pruned, waits = app.send("pruned"), app.send("waits")
    note(app, "kept")
    later = note(app, "cancelled late", delay=3600)
    copy(app, other)
    drain(other)
    until(lambda: prune(other._engine) or not store_of(other).get([pruned.id]))

    note(app, "late")
    later.cancel()
    with other.worker():
        result, conflicts = copy(app, other)
        until(lambda: "late" in ran)
        assert copy(app, other)[0].written == 0

    assert (result.is_open, conflicts) == (True, [])
    assert sorted(ran) == ["kept", "late", "pruned"]
    states = [other.job(job.id).status().state for job in (later, waits)]
    assert states == ["cancelled", "waiting"]


def test_what_both_stores_have_changed_is_named_once_and_the_target_keeps_its_own(app, other, ran):
    job = note(app, "ran")
    copy(app, other)
    drain(other)
    job.cancel()
    old, new = note(app, "old", key="same"), note(other, "new", key="same")

    assert copy(app, other)[1] == ["record 'key/same'", f"job {job.id}"]
    assert copy(app, other)[1] == []
    assert other.job(job.id).status().state == "succeeded"
    assert other.job(key="same").id == new.id
    assert other.job(old.id).status().state == "ready"


@pytest.mark.repairs
@pytest.mark.soak
@pytest.mark.stores("sqlite")
def test_ordered_and_limited_jobs_from_both_stores_all_run(app, other, ran):
    def produce(to, name):
        for number in range(2):
            to.send("event", {"text": f"event {name}{number}", "patient": 7})
            to.send("limited", {"text": f"limited {name}{number}"})

    produce(app, "a")
    copy(app, other)
    produce(app, "b")
    produce(other, "c")
    produce(app, "d")
    assert any("order/" in conflict for conflict in copy(app, other)[1])

    with other.worker():
        until(lambda: len(ran) == 16, 120, lambda: ran)
    assert len(set(ran)) == 16


def test_lock_tokens_keep_growing_if_both_stores_have_given_some(app, other):
    note(app, "any")
    copy(app, other)
    for each in (other, app):
        with each.lock("payroll") as lease:
            token = lease.token
    assert copy(app, other)[1] == []
    counters = [record.value for record in store_of(other).scan("fence/", 10)]
    assert counters == [b'{"token":%d}' % token]


@pytest.mark.stores("memory")
def test_after_the_ledger_has_expired_nothing_is_copied_again(app, other, ran):
    note(app, "once")
    copy(app, other)
    for each in (app, other):
        Clock(each).advance(ledger.KEPT_FOR + 1)
    with pytest.raises(tarry.InvalidState, match="no longer knows which jobs"):
        copy(app, other)

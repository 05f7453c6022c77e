"""Locks and breakers when the store's clock steps, and when another release shares the store."""

import contextlib

import pytest

import tarry
from tarry._guards import overview
from tarry.testing import drain
from tests.support.clock_steps import HOUR, edit_records, step_clock, stored
from tests.support.waiting import until

pytestmark = [pytest.mark.logic, pytest.mark.stores("memory")]


def is_free(app, name):
    with contextlib.suppress(tarry.LockTimeout), app.lock(name, wait=0, lease=0.1):
        return True
    return False


def fail(breaker):
    with pytest.raises(ConnectionError), breaker:
        raise ConnectionError


def test_a_dead_holders_lock_is_free_one_lease_after_a_step_back(app):
    dead = app.lock("payroll", lease=600).acquire()
    dead._renewer.drop(dead)
    step_clock(app, -HOUR)
    assert not is_free(app, "payroll")
    step_clock(app, 550)
    assert not is_free(app, "payroll")  # the holder's lease counts, not the waiter's
    step_clock(app, 51)
    with app.lock("payroll", wait=0) as lease:
        assert lease.token > dead.token


def test_a_live_holder_keeps_its_lock_through_a_step_back(app):
    with app.lock("payroll", lease=3) as lease:
        step_clock(app, -HOUR)
        assert not is_free(app, "payroll")
        [before] = overview.locks(app._core)
        until(lambda: overview.locks(app._core)[0].expires_at > before.expires_at)
        assert lease.held
        assert not is_free(app, "payroll")


def test_a_dead_waiters_reservation_ends_after_a_step_back(app):
    with app.lock("payroll", lease=600):
        now = app._core.store.now()
        waiter = {"id": "dead", "since": now - 1, "until": now + 3}
        edit_records(app, "lock/", lambda record: record | {"heir": waiter})
        step_clock(app, -HOUR)
    assert not is_free(app, "payroll")
    step_clock(app, 4)
    assert is_free(app, "payroll")


def test_a_step_forward_ends_a_lease_and_its_holder_is_told(app, caplog):
    with app.lock("payroll", lease=3) as first:
        step_clock(app, HOUR)
        with app.lock("payroll", wait=0) as second:
            assert second.token > first.token
            until(lambda: "clock stepped forward" in caplog.text)
            assert (first.held, second.held) == (False, True)


@pytest.mark.parametrize("writer", ["this release", "the first release"])
def test_an_open_breaker_admits_a_probe_one_reset_after_a_step_back(app, writer):
    breaker = app.breaker("central", failures=1, reset=600)
    fail(breaker)
    if writer == "the first release":
        edit_records(app, "breaker/", lambda it: {k: it[k] for k in it.keys() - {"written_at"}})
    step_clock(app, -HOUR)
    assert breaker.state() == "open"
    step_clock(app, 601)

    def probe():
        with contextlib.suppress(tarry.CircuitOpen), breaker:
            return True

    until(probe)
    assert breaker.state() == "closed"


def test_a_failure_leaves_the_window_after_a_step_back(app):
    breaker = app.breaker("central", failures=3, window=60)
    fail(breaker)
    step_clock(app, -HOUR)
    fail(breaker)
    step_clock(app, 61)
    fail(breaker)
    assert breaker.state() == "closed"


def test_a_probe_that_spans_a_step_back_closes_the_breaker(app):
    breaker = app.breaker("central", failures=1, reset=30)
    fail(breaker)
    step_clock(app, 31)
    with breaker:
        step_clock(app, -HOUR)
    assert breaker.state() == "closed"


def test_refused_jobs_run_one_reset_after_a_step_back(app):
    breaker = app.breaker("central", failures=1, reset=600)
    fail(breaker)
    job = app.task(lambda: 1, name="push", breaker=breaker).enqueue()
    drain(app)
    step_clock(app, -HOUR)
    drain(app)
    assert job.status().state == "waiting"
    step_clock(app, 601)
    until(lambda: (drain(app), job.status().state == "succeeded")[1])


def test_fields_of_a_later_release_are_kept(app):
    breaker = app.breaker("central")
    fail(breaker)
    with app.lock("payroll", lease=3):
        edit_records(app, "", lambda record: record | {"later": 1})
        before = stored(app, "lock/")["lock/payroll"]["holder"]["until"]
        until(lambda: stored(app, "lock/")["lock/payroll"]["holder"]["until"] > before)
        assert stored(app, "lock/")["lock/payroll"]["later"] == 1
    assert is_free(app, "payroll")
    fail(breaker)
    breaker.reset()
    assert [it["later"] for it in stored(app, "").values()] == [1, 1]  # the breaker and the counter

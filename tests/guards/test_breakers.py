import asyncio
import contextlib
import contextvars
import threading
import tracemalloc

import msgspec
import pytest

import tarry
from tarry._core import alerting
from tarry._core.paging import records
from tarry._guards import local_breakers, overview
from tarry.testing import Clock, isolated
from tests.guards.calls import admits, begin, fail
from tests.support.waiting import until

pytestmark = [pytest.mark.logic, pytest.mark.stores("memory")]


def alerts(app):
    posted = records(app._core.store, alerting.PREFIX)
    return [msgspec.json.decode(record.value, type=alerting.AlertEvent) for record in posted]


@pytest.fixture
def half_open(app):
    def make(**options):
        breaker = app.breaker("central", failures=1, reset=100, on=OSError, **options)
        fail(breaker)
        Clock(app).advance(100)
        assert breaker.state() == "half_open"
        return breaker

    return make


@pytest.mark.integration
@pytest.mark.stores("memory", "shared")
def test_failures_open_it_and_alert_once_and_an_operator_closes_it(app):
    breaker = app.breaker("central", failures=3, reset=600)
    fail(breaker, 2)
    assert admits(breaker)
    assert [(b.state, b.failures) for b in overview.breakers(app._core)] == [("closed", 2)]

    fail(breaker, error=OSError("no\x1broute"))

    with pytest.raises(tarry.CircuitOpen) as refusal:
        breaker(pytest.fail)("it was called")
    assert refusal.value.breaker == "central"
    assert 400 < refusal.value.retry_after <= 600.01
    [status], [alert] = overview.breakers(app._core), alerts(app)
    assert (status.name, status.state, status.probing) == ("central", "open", False)
    assert (alert.kind, alert.subject) == ("breaker_opened", "central")
    assert alert.message.endswith(r"after 3 failures, the last: OSError: no\x1broute")
    assert admits(app.breaker("other"))
    assert not admits(app.breaker("central"))

    assert overview.reset_breaker(app._core, "central")
    assert not overview.reset_breaker(app._core, "unknown")
    until(lambda: admits(breaker))
    assert [(b.state, b.failures) for b in overview.breakers(app._core)] == [("closed", 0)]


def test_only_failures_within_the_window_count(app):
    breaker = app.breaker("central", failures=3, window=100)
    for _ in range(5):
        fail(breaker)
        Clock(app).advance(60)
    assert breaker.state() == "closed"
    fail(breaker, 2)
    assert breaker.state() == "open"
    breaker.reset()
    assert admits(breaker)


def test_two_of_three_successes_leave_it_half_open_and_a_failure_reopens_it(app, half_open):
    breaker = half_open(successes=3)
    assert [admits(breaker) and breaker.state() for _ in range(2)] == ["half_open"] * 2

    fail(breaker)

    assert breaker.state() == "open"
    assert not admits(breaker)
    Clock(app).advance(100)
    states = [admits(breaker) and breaker.state() for _ in range(3)]
    assert states == ["half_open", "half_open", "closed"]
    assert len(alerts(app)) == 1


def test_a_probe_that_hangs_is_replaced_after_the_probe_timeout(app, half_open):
    breaker = half_open(probe_timeout=200)
    end = begin(breaker)
    Clock(app).advance(100)
    assert not admits(breaker)
    assert overview.breakers(app._core)[0].probing
    Clock(app).advance(100)
    assert admits(breaker)

    end(OSError())

    assert breaker.state() == "closed"


def test_probes_that_outlast_the_probe_timeout_still_close_it(app, half_open):
    breaker = half_open(probe_timeout=200, successes=2)
    first = begin(breaker)
    Clock(app).advance(200)
    second = begin(breaker)
    first()
    assert not admits(breaker)
    second()
    assert breaker.state() == "closed"


@pytest.mark.parametrize("error", [KeyError(), KeyboardInterrupt(), tarry.Snooze(1)], ids=repr)
def test_a_probe_that_raises_an_ignored_error_makes_way_at_once(half_open, error):
    breaker = half_open(probe_timeout=600)
    fail(breaker, error=error)
    assert breaker.state() == "half_open"
    assert admits(breaker)


@pytest.mark.parametrize("moment", ["in the call", "while it is being admitted"])
def test_a_cancelled_probe_makes_way_at_once(app, half_open, monkeypatch, moment):
    breaker = half_open(probe_timeout=600)
    reached, proceed, apply = threading.Event(), threading.Event(), local_breakers.apply

    def slow(*args):
        result = apply(*args)
        reached.set()
        proceed.wait(60)
        return result

    @breaker
    async def call():
        reached.set()
        await asyncio.sleep(600)

    async def main():
        task = asyncio.create_task(call())
        await asyncio.to_thread(reached.wait)
        while task.cancel():
            await asyncio.sleep(0)
        proceed.set()

    if moment != "in the call":
        monkeypatch.setattr(local_breakers, "apply", slow)
    asyncio.run(main())
    until(lambda: not overview.breakers(app._core)[0].probing)
    assert breaker.state() == "half_open"
    until(lambda: admits(breaker))


def test_calls_from_before_it_opened_cannot_reopen_it(app):
    breaker = app.breaker("central", failures=1, reset=100)
    stragglers = [begin(breaker) for _ in range(3)]
    fail(breaker)
    Clock(app).advance(100)
    stragglers[0]()
    stragglers[1](OSError())
    assert breaker.state() == "half_open"
    assert admits(breaker)
    stragglers[2](OSError())
    assert breaker.state() == "closed"


def test_async_calls_open_probe_and_close_it(app):
    breaker = app.breaker("central", failures=2, reset=100)

    @breaker
    async def fetch(up):
        await asyncio.sleep(0)
        if not up:
            raise OSError
        return "up"

    async def main():
        errors = await asyncio.gather(*(fetch(False) for _ in range(20)), return_exceptions=True)
        assert {type(error) for error in errors} <= {OSError, tarry.CircuitOpen}
        with pytest.raises(tarry.CircuitOpen):
            await fetch(True)
        Clock(app).advance(100)
        assert await fetch(True) == "up"
        assert await breaker.astate() == "closed"
        fail(breaker, 2)
        await breaker.areset()
        assert await fetch(True) == "up"

    asyncio.run(main())


@pytest.mark.parametrize(
    ("on", "error", "counts"),
    [
        (OSError, ConnectionError(), True),
        ([KeyError, OSError], KeyError(), True),
        (OSError, KeyError(), False),
        (OSError, ExceptionGroup("", [KeyError(), OSError()]), True),
        (lambda error: error.args[0] >= 500, ValueError(503), True),
        (lambda error: error.args[0] >= 500, ValueError(404), False),
        (lambda error: error.status, ValueError(), True),
        (Exception, tarry.CircuitOpen("other", 1), False),
        (Exception, tarry.Retry(), False),
        (Exception, tarry.Abort(), False),
        (BaseException, asyncio.CancelledError(), False),
    ],
)
def test_what_counts_as_a_failure(app, on, error, counts):
    breaker = app.breaker("central", failures=1, on=on)
    fail(breaker, error=error)
    assert admits(breaker) is not counts


def test_a_failure_counts_once_however_deeply_the_breaker_is_nested(app):
    breaker = app.breaker("central", failures=10)

    def translate():
        try:
            with breaker, app.breaker("other"), app.breaker("central", failures=10):
                raise OSError
        except OSError as error:
            raise ValueError from error

    with pytest.raises(ValueError):  # noqa: PT011
        breaker(translate)()
    assert [b.failures for b in overview.breakers(app._core)] == [1, 1]


def test_a_probe_may_pass_through_its_own_breaker_again(half_open):
    breaker = half_open()
    with breaker:
        assert not contextvars.Context().run(admits, breaker)
        assert admits(breaker)
    assert breaker.state() == "closed"


def test_a_probe_that_swallows_the_failure_of_a_call_inside_it_does_not_close_it(half_open):
    breaker = half_open()
    with breaker:
        fail(breaker)
    assert breaker.state() == "open"


def test_a_block_may_end_in_another_context_than_it_began_in(half_open):
    breaker = half_open()
    for error, state in ((None, "closed"), (OSError(), "open")):
        contextvars.Context().run(breaker.__enter__)
        contextvars.Context().run(breaker.__exit__, None, error, None)
        assert breaker.state() == state


def test_calls_leave_no_growing_chain_in_the_context(app):
    breaker = app.breaker("central")
    call = breaker(breaker(lambda: admits(breaker)))
    call()
    tracemalloc.start()
    for _ in range(3000):
        call()
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/breaker.py")])
    tracemalloc.stop()
    assert len(held.traces) < 100


def test_closed_or_open_it_makes_no_request_for_a_call(app, monkeypatch):
    closed, opened = app.breaker("closed"), app.breaker("open", failures=1, reset=600)
    assert admits(closed)
    fail(opened)
    store, askers = app._core.store, set()
    for name in ("read", "transact"):
        real = getattr(store, name)
        monkeypatch.setattr(
            store, name, lambda *a, f=real, **k: askers.add(threading.get_ident()) or f(*a, **k)
        )
    assert all(admits(closed) and not admits(opened) for _ in range(100))
    assert threading.get_ident() not in askers
    assert admits(app.breaker("new"))
    assert threading.get_ident() in askers


@pytest.mark.stores("mysql", "redis")
def test_with_the_store_down_it_works_per_process(proxy, url, namespace, app):
    cut_off = tarry.App(proxy.route(url), namespace=namespace, timeout=1)
    breaker = cut_off.breaker("central", failures=3, reset=2)
    proxy.silence()
    with contextlib.closing(cut_off):
        fail(breaker, 3)
        assert not admits(breaker)
        end = until(lambda: begin(breaker))
        assert not admits(breaker)
        end()
        assert admits(breaker)

        fail(app.breaker("central", failures=1, reset=600))
        assert admits(breaker)
        proxy.restore()
        until(lambda: not admits(breaker))


def test_a_store_that_only_refuses_writes_does_not_wipe_the_local_count(app, monkeypatch):
    tries = []

    def refuse(*_, **__):
        tries.append(1)
        raise tarry.StoreUnavailable("full")

    breaker = app.breaker("central", failures=2, reset=600)
    monkeypatch.setattr(local_breakers, "_POLL", 0.01)
    monkeypatch.setattr(app._core.store, "transact", refuse)
    fail(breaker)
    until(lambda: len(tries) > 3)
    fail(breaker)
    assert not admits(breaker)


def test_unused_breakers_are_forgotten_and_their_thread_ends(app, monkeypatch):
    monkeypatch.setattr(local_breakers, "_POLL", 0.01)
    monkeypatch.setattr(local_breakers, "_FORGET_AFTER", 0.05)
    breaker = app.breaker("central", failures=1, reset=600)
    fail(breaker)
    local = app._guards.breakers.get()
    until(lambda: local._thread is None)
    assert not local.by_name
    assert not admits(breaker)


def test_closing_the_app_ends_the_thread_and_it_can_be_used_again(app):
    before, breaker = set(threading.enumerate()), app.breaker("central", failures=1, reset=600)
    fail(breaker)
    app.close()
    assert set(threading.enumerate()) <= before
    assert not admits(breaker)


def test_an_isolated_test_has_its_own_breakers(app):
    breaker = app.breaker("central", failures=1, reset=600)
    with isolated(app):
        fail(breaker)
    with isolated(app):
        assert admits(breaker)
    fail(breaker)
    with isolated(app):
        assert admits(breaker)
    assert not admits(breaker)


@pytest.mark.parametrize(
    "options",
    [
        {"failures": 0}, {"failures": 1001}, {"window": 0}, {"reset": "30"}, {"successes": 1.5},
        {"probe_timeout": -1}, {"on": "OSError"}, {"on": OSError()},
    ],
    ids=str,
)  # fmt: skip
def test_bad_options_are_refused_by_name(app, options):
    with pytest.raises(tarry.InvalidArgument, match=f"^{next(iter(options))} must"):
        app.breaker("central", **options)


def test_a_generator_is_refused_since_calling_it_proves_nothing(app):
    with pytest.raises(tarry.ConfigError, match="generator"):
        app.breaker("central")(lambda: (yield))

"""Wrappers that hide an async function, as tasks, providers and guarded functions."""

import asyncio
import functools
import inspect
import threading

import pytest

import tarry
from tarry.testing import Clock, drain
from tests.jobs.callables.helpers import (
    Decorator,
    double,
    passes_on,
    run,
    without_wraps,
)

pytestmark = pytest.mark.logic


def through_a_variable(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        with threading.Lock():
            result = function(*args, **kwargs)
        return result  # noqa: RET504

    return wrapper


def unclear(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return [function(*args, **kwargs)].pop()

    return wrapper


def in_a_lambda(function):
    return lambda *args, **kwargs: [function][0](*args, **kwargs)


class AsyncObject:
    def __init__(self, function):
        self.function = function

    async def __call__(self, *args, **kwargs):
        return await self.function(*args, **kwargs)


def runs_it(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return asyncio.run(function(*args, **kwargs))

    return wrapper


def runs_it_if_needed(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        return result

    return wrapper


CLEARLY_ASYNC = [
    passes_on, through_a_variable, without_wraps, Decorator, AsyncObject, functools.partial,
]  # fmt: skip
LOOKS_SYNC = [unclear, in_a_lambda]
REALLY_SYNC = [runs_it, runs_it_if_needed]


@pytest.mark.parametrize("wrap", CLEARLY_ASYNC + LOOKS_SYNC + REALLY_SYNC)
def test_a_wrapped_async_function_runs_its_body(app, wrap):
    task = app.task(wrap(double), attempts=1)
    assert run(app, task, 2) == 4
    assert (task(2) if wrap in REALLY_SYNC else asyncio.run(task(2))) == 4


@pytest.mark.parametrize("wrap", CLEARLY_ASYNC)
def test_a_timeout_cancels_a_wrapped_async_task(app, wrap):
    async def hang():
        await asyncio.Event().wait()

    job = app.task(wrap(hang), timeout=0.01, attempts=1).enqueue()
    drain(app)
    assert job.status().errors[-1].type == "TimeoutError"


@pytest.mark.parametrize("wrap", [passes_on, unclear, in_a_lambda])
def test_wrapped_async_hooks_and_tasks_share_one_loop(app, wrap):
    loops, called = [], threading.Event()

    async def note(*_):
        loops.append(asyncio.get_running_loop())
        if len(loops) == 3:
            called.set()

    async def fail():
        await note()
        raise OSError(tarry.current().task)

    app.on_start(wrap(note))
    job = app.task(wrap(fail), name="fail", attempts=1, on_failure=wrap(note)).enqueue()
    with app.worker():
        assert called.wait(30)
    assert len(set(loops)) == 1
    assert job.status().errors[-1].message == "fail"


@pytest.mark.parametrize("wrap", [passes_on, unclear])
def test_a_sync_step_refuses_a_wrapped_async_function(app, wrap):
    @app.task(attempts=1)
    def stepping():
        return tarry.current().step("one", wrap(double), 2)

    with pytest.raises(tarry.JobFailed, match="astep"):
        run(app, stepping)


def call(function, wrap):
    async def awaited():
        return await function()

    return function() if wrap in REALLY_SYNC else asyncio.run(awaited())


@pytest.mark.parametrize("wrap", CLEARLY_ASYNC + LOOKS_SYNC + REALLY_SYNC)
@pytest.mark.stores("memory")
def test_a_breaker_opens_and_probes_for_a_wrapped_async_function(app, wrap):
    breaker, errors = app.breaker("partner", failures=2, reset=10), [ConnectionError()] * 2

    async def partner():
        if errors:
            raise errors.pop()
        return "up"

    guarded = breaker(wrap(partner))
    clock = Clock(app)
    for expected in (ConnectionError, ConnectionError, tarry.CircuitOpen):
        with pytest.raises(expected):
            call(guarded, wrap)
    assert call(tarry.retrying(on=OSError, fallback=str)(breaker(unclear(partner))), unclear) == ""
    clock.advance(11)
    errors.append(ConnectionError())
    with pytest.raises(ConnectionError):
        call(guarded, wrap)
    assert breaker.state() == "open"


@pytest.mark.parametrize("wrap", CLEARLY_ASYNC + LOOKS_SYNC + REALLY_SYNC)
def test_retrying_repeats_a_wrapped_async_function(wrap):
    calls = []

    async def flaky():
        calls.append(1)
        raise OSError

    retried = tarry.retrying(on=OSError, attempts=3, backoff=0, fallback=lambda: "gave up")
    assert call(retried(wrap(flaky)), wrap) == "gave up"
    assert len(calls) == 3


@pytest.mark.parametrize("wrap", [passes_on, unclear, runs_it])
def test_a_dependency_stays_open_while_a_wrapped_body_runs(app, wrap):
    events = []

    def session():
        yield "db"
        events.append("closed")

    async def work(db=tarry.Depends(session)):
        events.append(db)

    run(app, app.task(wrap(work)))
    assert events == ["db", "closed"]


@pytest.mark.parametrize("wrap", CLEARLY_ASYNC + LOOKS_SYNC)
def test_a_wrapped_async_provider_is_awaited_or_refused(app, wrap):
    provider = tarry.Depends(wrap(functools.partial(double, 2)))

    async def awaits(n=provider):
        return n

    assert run(app, app.task(unclear(awaits) if wrap in CLEARLY_ASYNC else awaits)) == 4
    with pytest.raises(tarry.ConfigError, match="async def"):
        app.task(lambda n=provider: n)()


def test_a_provider_that_runs_its_own_coroutine_serves_a_sync_task(app):
    provider = tarry.Depends(runs_it(functools.partial(double, 2)))
    assert run(app, app.task(lambda n=provider: n)) == 4


def test_a_wrapped_generator_is_middleware_and_not_a_task(app):
    seen = []

    def note(label, run):
        seen.append(label)
        yield

    with pytest.raises(tarry.ConfigError, match="is a generator"):
        app.task(passes_on(note))
    app.middleware(functools.partial(passes_on(note), "outer"))
    run(app, app.task(lambda: None))
    assert seen == ["outer"]

"""Wrappers, partials, objects and methods, as tasks, providers and guarded functions."""

import asyncio
import functools
import importlib
import inspect
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest

import tarry
from tarry.testing import Clock, drain

pytestmark = pytest.mark.logic


def run(app, task, /, *args, **kwargs):
    job = task.enqueue(*args, **kwargs)
    drain(app)
    return job.result(timeout=0)


# Ways to hide an async function.


def passes_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def through_a_variable(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        with threading.Lock():
            result = function(*args, **kwargs)
        return result  # noqa: RET504

    return wrapper


def without_wraps(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def unclear(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return [function(*args, **kwargs)].pop()

    return wrapper


def in_a_lambda(function):
    return lambda *args, **kwargs: [function][0](*args, **kwargs)


class Decorator:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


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


async def double(n: int) -> int:
    await asyncio.sleep(0)
    return n * 2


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


# Decorators that change the arguments.


def session_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("db", *args, **kwargs)

    return wrapper


def session_last(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, "db", **kwargs)

    return wrapper


def session_by_name(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, session="db", **kwargs)

    return wrapper


def session_in_kwargs(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        kwargs["session"] = "db"
        return function(*args, **kwargs)

    return wrapper


def session_if_absent(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if "session" in kwargs:
            return function(*args, **kwargs)
        return function(*args, session="db", **kwargs)

    return wrapper


def session_from_a_container(function, container=(("session", "db"),)):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **dict(container), **kwargs)

    return wrapper


def session_and_named(function):
    @functools.wraps(function)
    def wrapper(order):
        return function("db", order)

    return wrapper


def session_prepended(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        args = ("db", *args)
        return function(*args, **kwargs)

    return wrapper


def takes_args_apart(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(args[0], **kwargs)

    return wrapper


def reads_position(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        assert args[0] == 7
        return function(*args, **kwargs)

    return wrapper


def reads_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        assert kwargs["order"] == 7
        return function(*args, **kwargs)

    return wrapper


def renames(function):
    @functools.wraps(function)
    def wrapper(first, *args, **kwargs):
        return function(first, *args, **kwargs)

    return wrapper


def positions_only(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def leading(session: object, order: int):
    return [str(session), order]


def trailing(order: int, session: object):
    return [str(session), order]


def defaulted(order: int, session="db"):
    return [session, order]


def injected(order: int, session=None, other=tarry.Depends(dict)):
    return [session, order, *other]


TARGET = "real"
DECORATED = {
    "first": session_first(leading),
    "prepended": session_prepended(leading),
    "takes args apart": takes_args_apart(defaulted),
    "hides a default": session_by_name(defaulted),
    "last": session_last(trailing),
    "by name": session_by_name(trailing),
    "by name, declared first": session_by_name(leading),
    "in kwargs": session_in_kwargs(trailing),
    "if absent": session_if_absent(trailing),
    "from a container": session_from_a_container(trailing),
    "named parameters": session_and_named(leading),
    "beside Depends": session_in_kwargs(injected),
    "mock.patch": mock.patch(f"{__name__}.TARGET", new_callable=lambda: "db")(trailing),
    "reads a position": reads_position(defaulted),
    "reads a keyword": reads_keyword(defaulted),
    "renames": renames(defaulted),
    "positions only": positions_only(defaulted),
    "stacked": passes_on(reads_position(Decorator(session_first(leading)))),
    "under a guard": tarry.retrying(on=OSError)(reads_position(defaulted)),
    "partial": functools.partial(leading, "db"),
    "partial of a wrapper": functools.partial(reads_position(trailing), session="db"),
    "lru_cache": functools.lru_cache(defaulted),
    "context manager": contextmanager(lambda: (yield))()(defaulted),
}


@pytest.mark.parametrize("case", DECORATED)
def test_callers_pass_only_their_own_arguments(app, case):
    task = app.task(DECORATED[case], attempts=1)
    assert run(app, task, 7) == run(app, task, order=7) == task(order=7) == ["db", 7]
    with pytest.raises(tarry.InvalidArgument, match="'order'"):
        task.enqueue("seven")
    job = app.send(task.name, {"order": 7})  # the stored name is the function's own
    drain(app)
    assert job.result(timeout=0) == ["db", 7]


@pytest.mark.parametrize(
    "case", sorted(DECORATED.keys() - {"from a container", "takes args apart"})
)
def test_a_missing_argument_is_refused_at_the_call(app, case):
    with pytest.raises(tarry.InvalidArgument, match="'order' is missing"):
        app.task(DECORATED[case]).enqueue()


def test_a_wrapper_can_add_a_parameter(app):
    @functools.wraps(defaulted)
    def wrapper(*args, dry_run=False, **kwargs):
        return "skipped" if dry_run else defaulted(*args, **kwargs)

    task = app.task(wrapper)
    assert (run(app, task, 7, dry_run=True), run(app, task, 7)) == ("skipped", ["db", 7])


def test_a_wrapper_can_take_a_keyword_out(app):
    @functools.wraps(defaulted)
    def wrapper(*args, **kwargs):
        return kwargs.pop("skip", None) or defaulted(*args, **kwargs)

    assert run(app, app.task(wrapper), 7, skip="skipped") == "skipped"


def test_a_wrapper_does_not_change_the_key_of_a_unique_job(app):
    @functools.wraps(defaulted)
    def wrapper(*args, dry_run=False, **kwargs):
        return dry_run or defaulted(*args, session="other", **kwargs)

    first = app.task(defaulted, name="one", unique=True).enqueue(7)
    del app._engine.tasks["one"]
    assert app.task(wrapper, name="one", unique=True).enqueue(7).id == first.id


def test_the_wrappers_of_asgiref_are_tasks(app):
    sync = pytest.importorskip("asgiref.sync")
    task = app.task(sync.async_to_sync(double))
    assert task.name == f"{__name__}.double"
    assert run(app, task, 2) == task(2) == 4
    assert run(app, app.task(sync.sync_to_async(defaulted)), 7) == ["db", 7]


def test_a_wrapt_decorator_can_supply_an_argument(app):
    @pytest.importorskip("wrapt").decorator
    def with_session(wrapped, instance, args, kwargs):
        return wrapped("db", *args, **kwargs)

    assert run(app, app.task(with_session(leading)), 7) == ["db", 7]


def test_a_decorator_above_the_task_keeps_its_methods(app):
    task = passes_on(app.task(defaulted))
    assert task.name == f"{__name__}.defaulted"
    assert run(app, task, 7) == ["db", 7]
    assert task.using(queue="other").enqueue(7).status().queue == "other"
    outer = app.task(task, name="outer")
    assert outer.enqueue(7).status().task == "outer"


def test_a_mock_of_enqueue_also_covers_using(app):
    task = app.task(defaulted)
    with mock.patch.object(task, "enqueue") as enqueue:
        task.using(delay=1).enqueue(7)
    enqueue.assert_called_once_with(7)


def test_a_decorated_handle_method_gets_its_arguments(app):
    @app.handler
    @dataclass
    class Archive:
        order: int

        @session_last
        async def handle(self, session):
            return [session, self.order]

    job = app.dispatch(Archive(7))
    drain(app)
    assert job.result(timeout=0) == ["db", 7]


# Methods.


@pytest.mark.parametrize("slots", [False, True])
def test_static_and_class_methods_work_in_either_order(app, slots):
    @dataclass(slots=slots)
    class Mailer:
        @app.task
        @staticmethod
        def a(to: str):
            return [True, to]

        @staticmethod
        @app.task
        def b(to: str):
            return [True, to]

        @app.task
        @classmethod
        def c(cls, to: str):
            return [cls is Mailer, to]

        @classmethod
        @app.task
        def d(cls, to: str):
            return [cls is Mailer, to]

    for task in (getattr(holder, name) for holder in (Mailer, Mailer()) for name in "abcd"):
        assert run(app, task.using(priority=1), "ann") == task("ann") == [True, "ann"]
        with pytest.raises(tarry.InvalidArgument, match="'to'"):
            task.enqueue(5)
    assert not [name for name in vars(Mailer) if "tarry" in name]

    class Sub(Mailer): ...

    assert Sub.d("ann") == [False, "ann"]
    with pytest.raises(tarry.InvalidArgument, match="subclass Sub"):
        Sub.d.enqueue("ann")


def test_an_instance_method_needs_an_annotated_self(app):
    with pytest.raises(tarry.ConfigError, match='self: "Mailer"'):

        class Mailer:
            @app.task
            def send(self, to): ...


@dataclass
class Sender:
    host: str


def test_an_instance_method_stores_its_instance(app):
    class Methods:
        @app.task
        def send(self: Sender, to: str, subject: str = "hi"):
            return [self.host, to, subject]

    with mock.patch.object(Sender, "send", vars(Methods)["send"], create=True):
        sender = Sender("smtp")
        assert run(app, sender.send.using(priority=1), "a", "b") == ["smtp", "a", "b"]
        assert sender.send("a") == run(app, Sender.send, sender, "a") == ["smtp", "a", "hi"]


# One name, two declarations.


class Client:
    def __init__(self, host):
        self._settings = {"host": host}

    def send(self): ...

    def __call__(self): ...


def captures(value):
    return lambda: value


def defaults_to(value):
    return lambda x=value: x


def annotated(kind):
    def function(x: kind): ...

    return function


DIFFERENT = {
    "numbers": (captures(2), captures(3)),
    "lists": (captures([1]), captures([])),
    "objects": (captures(Client("a")), captures(Client("b"))),
    "classes": (captures(int), captures(str)),
    "defaults": (defaults_to(2), defaults_to(3)),
    "annotations": (annotated(int), annotated(str)),
    "lambdas on one line": (lambda: 1, lambda: 2),
    "without wraps": (without_wraps(leading), without_wraps(trailing)),
    "with wraps": (passes_on(leading), passes_on(trailing)),
    "other decorators": (passes_on(leading), session_first(leading)),
    "partials": (functools.partial(leading, 1), functools.partial(leading, 2)),
    "bound methods": (Client("a").send, Client("b").send),
    "callable objects": (Client("a"), Client("b")),
    "lru_cache": (functools.lru_cache(captures(2)), functools.lru_cache(captures(3))),
    "class decorators": (Decorator(captures(2)), Decorator(captures(3))),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_different_functions_cannot_share_a_name(app, case):
    first, second = DIFFERENT[case]
    app.task(first, name="one")
    app.task(first, name="one")
    with pytest.raises(tarry.ConfigError, match="two tasks are named"):
        app.task(second, name="one")


def test_an_app_factory_can_be_called_twice(app):
    flask = pytest.importorskip("flask")

    def create_app(database):
        web, seen = flask.Flask("shop"), []
        web.config["DATABASE"] = database

        @app.task(on_failure=print)
        @passes_on
        def which():
            seen.append(1)
            return web.config["DATABASE"]

        @app.handler
        def greet(command: Sender): ...

        return which

    assert run(app, create_app("first")) == "first"
    assert run(app, create_app("second")) == "second"


def test_a_reloaded_module_replaces_its_tasks(app, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    path = tmp_path / f"reloaded_{id(app)}.py"
    path.write_text("def work(): return 1\nfirst = work\ndef work(): return 2\n")
    module = importlib.import_module(path.stem)
    app.task(module.first)
    with pytest.raises(tarry.ConfigError, match="two tasks are named"):
        app.task(module.work)
    path.write_text("\n\n\n\ndef work(): return 'edited'\n")
    assert run(app, app.task(importlib.reload(module).work)) == "edited"


def test_a_wrapper_can_fill_a_parameter_whose_type_cannot_be_stored(app):
    def with_session(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            kwargs["session"] = threading.Event()
            return function(*args, **kwargs)

        return wrapper

    @app.task
    @with_session
    def save(n: int, session: threading.Event | None = None) -> str:
        return f"{n} {type(session).__name__}"

    assert run(app, save, 7) == "7 Event"

"""Decorators that change the arguments of a task."""

import functools
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest

import tarry
from tarry.testing import drain
from tests.jobs.callables.helpers import (
    Decorator,
    double,
    leading,
    passes_on,
    run,
    session_first,
    trailing,
)

pytestmark = pytest.mark.logic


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
    assert task.name == "tests.jobs.callables.helpers.double"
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

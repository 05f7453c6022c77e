"""Two declarations of one task name."""

import functools
import importlib

import pytest

import tarry
from tests.jobs.callables.helpers import (
    Decorator,
    Sender,
    leading,
    passes_on,
    run,
    session_first,
    trailing,
    without_wraps,
)

pytestmark = pytest.mark.logic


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

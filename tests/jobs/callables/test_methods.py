"""Static, class and instance methods as tasks."""

from dataclasses import dataclass
from unittest import mock

import pytest

import tarry
from tests.jobs.callables.helpers import (
    Sender,
    run,
)

pytestmark = pytest.mark.logic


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


def test_an_instance_method_stores_its_instance(app):
    class Methods:
        @app.task
        def send(self: Sender, to: str, subject: str = "hi"):
            return [self.host, to, subject]

    with mock.patch.object(Sender, "send", vars(Methods)["send"], create=True):
        sender = Sender("smtp")
        assert run(app, sender.send.using(priority=1), "a", "b") == ["smtp", "a", "b"]
        assert sender.send("a") == run(app, Sender.send, sender, "a") == ["smtp", "a", "hi"]

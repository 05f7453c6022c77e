from __future__ import annotations

import asyncio
import functools
from dataclasses import dataclass
from datetime import date

import pytest

import tarry
from tarry.testing import drain

pytestmark = pytest.mark.logic

DAY = date(2026, 3, 1)


@dataclass(frozen=True)
class Export:
    day: date


def test_a_command_reaches_its_handler_with_the_options_of_both(local):
    @local.handler(queue="exports")
    def export(command: Export, folder: str = tarry.Depends(lambda: "/out")) -> str:
        return f"{folder}/{command.day:%b}"

    job = local.dispatch(Export(DAY), owner=7)
    later = asyncio.run(local.adispatch(Export(DAY), delay=60))
    [chained] = local.chain(export.prepare(Export(DAY)))
    drain(local)
    assert job.result() == chained.result() == export(Export(DAY)) == "/out/Mar"
    assert (job.status().queue, job.status().owner) == ("exports", "7")
    assert later.status().state == "scheduled"


def test_a_class_with_handle_is_its_own_handler(local):
    def logged(method):
        return functools.wraps(method)(lambda *args, **kwargs: f"[{method(*args, **kwargs)}]")

    @local.handler(unique=True)
    @dataclass
    class Greet:
        name: str

        @logged
        def handle(self, greeting: str = tarry.Depends(lambda: "Hello")) -> str:
            return f"{greeting}, {self.name} of {type(self).__name__}"

    @local.handler
    @dataclass
    class GreetAgain(Greet):
        pass

    @local.handler
    @dataclass
    class Wait:
        until: date

        async def handle(self) -> date:
            return self.until

    jobs = [local.dispatch(command) for command in (Greet("Ann"), GreetAgain("Bo"), Wait(DAY))]
    assert [local.dispatch(Greet(name)).duplicate for name in ("Ann", "Cy")] == [True, False]
    drain(local)
    results = [job.result(0) for job in jobs]
    assert results == ["[Hello, Ann of Greet]", "[Hello, Bo of GreetAgain]", DAY]
    assert jobs[0].status().task.endswith(".Greet")
    assert Greet("Ann").handle() == results[0]


def test_a_command_has_exactly_one_handler(local):
    with pytest.raises(tarry.InvalidArgument, match=r"Export has no @app\.handler"):
        local.dispatch(Export(DAY))

    def first(command: Export): ...

    def second(command: Export): ...

    local.handler(first)
    with pytest.raises(tarry.ConfigError, match="has a handler already"):
        local.handler(second)


def test_a_handler_must_say_what_it_handles(local):
    def vague(command): ...

    def unknown(command: Nowhere): ...  # noqa: F821

    for target, message in [
        (vague, "annotate the first parameter"),
        (unknown, "Nowhere"),
        (lambda: None, "must take the command"),
        (Export, r"needs a handle\(self\) method"),
    ]:
        with pytest.raises(tarry.ConfigError, match=message):
            local.handler(target)

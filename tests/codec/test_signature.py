from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Any

import msgspec
import pytest

from tarry._codec import Codec
from tarry._errors import ConfigError, InvalidArgument
from tests.codec.samples import DAY

pytestmark = pytest.mark.logic

if TYPE_CHECKING:
    from sqlite3 import Connection


def export(user_id: int, start: date, scale: float = 1, db: Connection = ...) -> date: ...


def everything(a: int, b: int = 2, /, c: int = 3, *rest: date, d: int = 4, **more: date):
    return a, b, c, rest, d, more


@pytest.fixture
def signature():
    return Codec().signature(export, "export", skip=["db"])


def test_only_what_was_passed_is_stored_and_by_name(signature):
    data = signature.encode((7,), {"start": DAY})
    assert json.loads(data) == {"user_id": 7, "start": "2030-01-31"}
    assert signature.decode(msgspec.Raw(data)) == ((), {"user_id": 7, "start": DAY})
    assert signature.names == ("user_id", "start", "scale")
    assert signature.annotation("start") is date


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((1,), {}),
        ((1, 5), {"c": 6, "d": 7}),
        ((1, 5, 6, DAY, DAY), {"other": DAY}),
        ((1,), {"a": DAY, "rest": DAY, "more": DAY, "**a": DAY, "**": DAY}),
    ],
)
def test_every_kind_of_parameter_gets_what_it_was_given(args, kwargs):
    signature = Codec().signature(everything, "everything")
    back_args, back_kwargs = signature.decode(signature.encode(args, kwargs))
    assert everything(*back_args, **back_kwargs) == everything(*args, **kwargs)


def test_defaults_fill_the_positions_before_star_args():
    signature = Codec().signature(everything, "everything")
    data = b'{"a": 1, "rest": ["2030-01-31"], "other": "2030-01-31"}'
    assert signature.decode(data) == ((1, 2, 3, DAY), {"other": DAY})


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((7, "31/02/2026"), {}, "'start' must be a date, got '31/02/2026'"),
        ((7,), {"strat": DAY}, "there is no parameter 'strat'; did you mean 'start'?"),
        ((7,), {}, "'start' is missing"),
        ((), {}, "'user_id', 'start' are missing"),
        ((7, DAY), {"user_id": 7}, "'user_id' was given twice, by position and by name"),
        ((7, DAY), {"db": 1}, "'db' is supplied when the job runs; leave it out"),
        ((7, DAY, 1, 1), {}, "'db' is supplied when the job runs; leave it out"),
        ((7, DAY, 1, 1, 1), {}, "too many positional arguments (5) for (user_id, start, scale)"),
    ],
)
def test_a_wrong_call_names_the_parameter(signature, args, kwargs, message):
    with pytest.raises(InvalidArgument) as caught:
        signature.encode(args, kwargs)
    assert str(caught.value) == f"export(): {message}"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"{}", "'i' is missing"),
        (b'{"j": 1}', "'i' is missing"),
        (b'{"i": 1, "k": 1}', "no parameter 'k'"),
        (b'{"i": true}', "'i' must be an int, got a boolean"),
        (b"[1]", "must be a JSON object by parameter name, got an array"),
        (b"{'i': 1}", "not valid JSON"),
        (b'{"i": "\xff"}', "not valid"),
    ],
)
def test_stored_arguments_that_no_longer_fit_are_refused(data, message):
    def f(i: int, j: int = 0): ...

    signature = Codec().signature(f, "f")
    for step in (signature.normalize, signature.decode):
        with pytest.raises(InvalidArgument, match=message):
            step(data)


def test_equal_calls_share_a_key_however_they_are_spelt(signature):
    def key(*args, names=None, **kwargs):
        return signature.key(signature.encode(args, kwargs), names)

    assert key(7, DAY) == key(start=DAY, user_id=7) == key(7, DAY, 1.0) != key(7, DAY, 2)
    assert key(7, DAY, names=["start"]) == key(8, DAY, names=["start"]) != key(7, DAY)
    with pytest.raises(ConfigError, match="did you mean 'start'"):
        key(7, DAY, names=["strat"])


def test_a_default_that_cannot_be_stored_still_gives_a_key():
    def f(x: Any = ..., **more: int): ...

    signature = Codec().signature(f, "f")
    assert len({signature.key(data) for data in (b"{}", b'{"x": null}', b'{"y": 1}')}) == 3
    assert signature.key(b'{"x": 1, "y": 2}', ["more"]) == b'{"y":2}'


def test_annotations_resolve_through_wrappers_and_to_local_classes():
    def define():
        @dataclass
        class Inner:
            day: date

        @dataclass
        class Outer:
            inner: Inner

        async def f(x: Outer) -> list[Inner]: ...

        wrapper = functools.wraps(f)(lambda *args, **kwargs: f(*args, **kwargs))
        return Codec().signature(wrapper, "f"), Outer(Inner(DAY))

    signature, value = define()
    assert signature.decode(signature.encode((value,), {})) == ((), {"x": value})
    data = signature.result.encode([value.inner], "it")
    assert signature.result.decode(data, "it") == [value.inner]


def test_an_annotation_that_cannot_be_used_is_reported_at_first_use():
    @dataclass
    class Holder:
        number: complex

    def f(x: list[Holder]): ...

    unsupported = Codec().signature(f, "f")
    with pytest.raises(ConfigError, match=r"'x' has a field Holder.number .*app.codec\(complex"):
        unsupported.encode(([],), {})

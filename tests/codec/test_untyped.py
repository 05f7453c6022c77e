"""Values with no annotation, and values that convert to their annotation."""

import enum
import ipaddress
import json
import math
import sys
import types
from collections import ChainMap, Counter, OrderedDict, UserList, defaultdict, namedtuple
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, TypedDict
from urllib.parse import urlsplit

import attrs
import numpy
import pytest
from django.utils.datastructures import MultiValueDict
from django.utils.functional import SimpleLazyObject, lazy, lazystr
from django.utils.safestring import mark_safe

from tarry._codec import (
    MAX_BYTES,
    MAX_DEPTH,
    Codec,
    encode_by_value,
    needs_format_2,
    without_mark,
)
from tarry._errors import InvalidArgument, TooLarge
from tests.codec import samples as s
from tests.codec.samples import DAY, ID, REPEATED, Cat, taking, through

pytestmark = pytest.mark.logic

NAIVE = datetime(2030, 1, 31, 9, 30)
TAGGED = {"$type": "tuple", "value": [1]}
Point = namedtuple("Point", "x y")


class Plan(enum.StrEnum):
    FREE = "free"


@attrs.frozen(cache_hash=True)
class Parcel:
    _grams: int = attrs.field(validator=attrs.validators.gt(0))
    sent: date = None


@attrs.define
class Labels:
    names = attrs.field(converter=lambda text: text.split(","))
    count: int = attrs.field(converter=lambda number: number + 1)


@dataclass
class Order:
    day: date
    customer: "NotImported"  # noqa: F821


SAME_TYPE = [
    (True, "sent"),
    (),
    {1, 2},
    frozenset({(1, 2)}),
    b"\0\xff",
    bytearray(b"a"),
    DAY,
    time(9, 30),
    NAIVE,
    REPEATED,
    timedelta(days=-1, microseconds=1),
    Decimal("9.90"),
    Decimal("-Infinity"),
    Decimal("NaN"),
    ID,
    Path("a/b"),
    PureWindowsPath("c:/a"),
    ipaddress.ip_address("2001:db8::1"),
    ipaddress.ip_network("192.0.2.0/24"),
    ipaddress.ip_interface("192.0.2.1/24"),
    math.nan,
    -math.inf,
    {1: "a", "1": "b", None: 1, (1, DAY): 2, 1.5: 3},
    (TAGGED, {"$type": "pairs", "value": [[1, 2]]}, {"$format": 1}),
    s.Colour.RED,
    s.Size.SMALL,
    s.Corner.ORIGIN,
    s.Access.READ | s.Access.WRITE,
    HTTPStatus.OK,
    s.Kitten("a"),
    s.Box((1, {2})),
    s.Span(DAY),
    s.Line(Decimal(2)),
    Point(1, DAY),
    Parcel(1),
    Labels("a,b", 1),
    Order(DAY, (1, "Ada")),
]


@pytest.mark.parametrize("value", SAME_TYPE, ids=repr)
def test_a_value_with_no_annotation_comes_back_with_its_type(value):
    for annotation, whole in ((Any, value), (list, [value]), (dict, {"a": value})):
        assert repr(through(annotation, whole)) == repr(whole)
    assert repr(through(Any | None, value)) == repr(value)
    signature = taking(Any)
    assert needs_format_2(signature.encode((value,), {}))
    assert repr(signature.result.decode(signature.result.encode(value, "it"), "it")) == repr(value)


@pytest.mark.parametrize("value", SAME_TYPE, ids=repr)
def test_a_waiting_job_survives_the_addition_of_an_annotation(value):
    stored = taking(Any).encode((value,), {})
    cls = Path if isinstance(value, Path) else type(value)
    for annotation in (cls, cls | None):
        assert repr(taking(annotation).decode(stored)[1]["x"]) == repr(value)


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (defaultdict(list, a=[1]), {"a": [1]}),
        (OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
        (Counter("aa"), {"a": 2}),
        (ChainMap({"a": 1}), {"a": 1}),
        (types.MappingProxyType({"a": 1}), {"a": 1}),
        (UserList([1]), [1]),
        (type("Rows", (list,), {})([1]), [1]),
        (numpy.int64(3), 3),
        (numpy.float32(0.5), 0.5),
        (numpy.float64(0.1), 0.1),
        (numpy.True_, True),
        (numpy.str_("a"), "a"),
        (mark_safe("<b>"), "<b>"),
        (lazystr("a"), "a"),
        (SimpleLazyObject(lambda: "a"), "a"),
    ],
)
def test_a_stand_in_is_stored_as_the_plain_value_in_format_1(value, plain):
    for annotation in (Any, type(plain), type(plain) | None):
        signature = taking(annotation)
        assert signature.encode((value,), {}) == signature.encode((plain,), {})
        assert Codec().value(annotation).key(value, "") == Codec().value(annotation).key(plain, "")
    assert encode_by_value({"x": value}, "f()") == encode_by_value({"x": plain}, "f()")


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Any, memoryview(b"a"), b"a"),
        (Any, numpy.datetime64("2030-01-31"), DAY),
        (Any, urlsplit("//a"), ("", "a", "", "", "")),
        (Any, SimpleLazyObject(lambda: Cat("a")), Cat("a")),
        (Any, Counter([1]), {1: 1}),
        (Decimal, 0, Decimal(0)),
        (Decimal | None, 0.5, Decimal("0.5")),
        (int, 3.0, 3),
        (int, Decimal("3.00"), 3),
        (float, Decimal("0.5"), 0.5),
        (float | None, math.inf, math.inf),
        (bytes, bytearray(b"a"), b"a"),
        (Plan, "free", Plan.FREE),
        (Literal["free"], Plan.FREE, "free"),
        (Decimal | int, numpy.int8(1), 1),
        (datetime | str, NAIVE, NAIVE),
        (Parcel, Parcel(1, DAY), Parcel(1, DAY)),
        (s.Filter, {"since": DAY, "more": (1,)}, {"since": DAY, "more": (1,)}),
        (tuple[list[float] | list[str], Any], (["NaN"], ()), (["NaN"], ())),
        (tuple[set[Decimal] | frozenset[int], Any], ({Decimal(1)}, ()), ({Decimal(1)}, ())),
        (list[dict[str, Any]] | list, [(1,)], [(1,)]),
        (
            TypedDict("Odd", {"$type": str, "value": Any}),
            {"$type": "Odd", "value": ()},
            {"$type": "Odd", "value": ()},
        ),
    ],
)
def test_a_value_that_converts_without_loss_is_accepted(annotation, value, expected):
    assert repr(through(annotation, value)) == repr(expected)


@pytest.mark.parametrize(
    "value",
    [
        MultiValueDict({"a": [1, 2]}),
        numpy.datetime64("2030-01-31T00:00:00.000000001"),
        numpy.array([1, 2]),
        lazy(list, list)(),
        (n for n in ()),
        Cat,
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_with_no_equal_plain_value_is_refused(value):
    with pytest.raises(InvalidArgument, match=r"^f\(\): 'x' at \[0\] "):
        taking(Any).encode(((value,),), {})


def test_none_is_accepted_where_it_is_the_default_and_as_a_result():
    def f(note: str = None, other: str = "") -> str: ...  # noqa: RUF013

    signature = Codec().signature(f, "f")
    assert needs_format_2(stored := signature.encode((None,), {}))
    assert signature.decode(stored) == ((), {"note": None})
    assert signature.normalize(b'{"note": null}') == stored
    assert signature.result.decode(signature.result.encode(None, "it"), "it") is None
    with pytest.raises(InvalidArgument, match="'other' must be a str, got None"):
        signature.encode((None, None), {})


def test_an_annotation_that_cannot_be_resolved_counts_as_absent():
    def f(ids: "NotImported[int]", day: date = DAY): ...  # noqa: F821

    signature = Codec().signature(f, "f")
    assert signature.decode(signature.encode(((1,),), {})) == ((), {"ids": (1,)})
    assert needs_format_2(signature.encode((1,), {}))
    with pytest.raises(InvalidArgument, match="'day' must be a date"):
        signature.encode((1, "today"), {})
    with pytest.raises(InvalidArgument, match=r"at \.day must be a date"):
        through(Order, Order("today", 1))


@pytest.mark.parametrize("annotation", ["NotImported", complex, list[Fraction]])
def test_a_return_annotation_that_cannot_be_used_counts_as_absent(annotation):
    def f(): ...

    f.__annotations__["return"] = annotation
    signature = Codec().signature(f, "f")
    assert signature.result.decode(signature.result.encode([DAY], "it"), "it") == [DAY]
    with pytest.raises(InvalidArgument, match=r"^it is a complex, which tarry cannot store"):
        signature.result.encode(1j, "it")
    assert needs_format_2(signature.encode((), {}))  # the first release would fail the job
    assert signature.decode(signature.encode((), {})) == ((), {})


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.Money = dataclass(type("Money", (), {"__module__": "library"}))
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def tagged(name):
    return b'{"$format":2e999,"x":%b}' % json.dumps({"$type": name, "value": {}}).encode()


def test_a_class_of_another_package_needs_an_annotation(library):
    with pytest.raises(InvalidArgument, match=r"'x' is a Money, .* from the package 'library'"):
        through(Any, library.Money())
    with pytest.raises(InvalidArgument, match="'library:Money', which needs an annotation"):
        taking(Any).decode(tagged("library:Money"))
    assert through(library.Money, library.Money()) == library.Money()


@pytest.mark.parametrize(
    "name", ["this:s", "library:Lazy", "os:getcwd", "tests.codec.samples:Gone", "date?", ""]
)
def test_a_stored_name_imports_and_calls_nothing(name, library):
    library.__getattr__ = lambda name: pytest.fail(f"{name} was imported")
    before = set(sys.modules)
    with pytest.raises(InvalidArgument, match="which this process has not imported") as caught:
        taking(Any).decode(tagged(name))
    assert repr(name) in str(caught.value)
    assert set(sys.modules) == before


def test_a_class_in_a_function_is_found_only_by_a_task_beside_it():
    @dataclass
    class Local:
        number: int

    signature = Codec().signature(lambda x: x, "f")
    assert signature.decode(signature.encode((Local(1),), {})) == ((), {"x": Local(1)})
    with pytest.raises(InvalidArgument, match="define it at the top of a module"):
        through(Any, Local(1))


def test_registered_types_need_no_annotation():
    codec, loaded = Codec(), []
    codec.register(Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))
    codec.reference(Cat, lambda cat: cat.name, lambda name: loaded.append(name) or Cat(name))
    signature = taking(Any, codec)
    stored = signature.encode(({s.Kitten("a"): s.Box([Fraction(1, 3), Cat("a")])},), {})
    assert signature.normalize(stored) == stored
    assert signature.key(stored) != signature.key(signature.encode((Cat("b"),), {}))
    assert loaded == []
    assert signature.decode(stored)[1]["x"] == {Cat("a"): s.Box([Fraction(1, 3), Cat("a")])}
    assert loaded == ["a"]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (float, math.nan),
        (Decimal | None, Decimal("NaN")),
        (list[datetime], [NAIVE]),
        (ipaddress.IPv4Address, ipaddress.ip_address("192.0.2.1")),
        (dict[tuple[int, int], float], {(1, 2): math.inf}),
        (dict[int | str, int], {1: 1, "1": 2}),
        (list[dict[str, Any] | float], [TAGGED, math.inf]),
    ],
)
def test_a_new_value_sent_by_name_arrives_with_or_without_an_annotation(annotation, value):
    data = encode_by_value({"x": value}, "f()")
    for signature in (taking(annotation), taking(Any)):
        for stored in (data, signature.normalize(data)):
            assert repr(signature.decode(stored)[1]["x"]) == repr(value)


def test_the_stored_json_is_readable():
    stored = taking(Any).encode(([Decimal("9.90"), Cat("a"), {7: math.nan}],), {})
    assert json.loads(without_mark(stored))["x"] == [
        {"$type": "Decimal", "value": "9.90"},
        {"$type": "tests.codec.samples:Cat", "value": {"name": "a"}},
        {"$type": "pairs", "value": [[7, {"$type": "float", "value": "NaN"}]]},
    ]


def nest(depth, wrap):
    value = DAY
    for _ in range(depth):
        value = wrap(value)
    return value


def cycle():
    box = s.Box(None)
    box.item = (defaultdict(None, {1: box}),)
    return box


WRAPS = [lambda it: (it,), lambda it: {1: it}, s.Box]


@pytest.mark.parametrize("wrap", WRAPS)
def test_the_limit_on_depth_counts_values_and_not_their_tags(wrap):
    assert through(Any, nest(MAX_DEPTH, wrap)) == nest(MAX_DEPTH, wrap)
    with pytest.raises(TooLarge, match="nested more than 100 levels"):
        through(Any, nest(MAX_DEPTH + 1, wrap))


@pytest.mark.parametrize(
    "make",
    [cycle, lambda: (bytes(MAX_BYTES),), lambda: nest(40, lambda it: (it,) * 20_000)],
)
def test_an_endless_or_huge_value_is_refused(make):
    with pytest.raises(TooLarge, match=r"^f\(\): 'x' "):
        through(Any, make())

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from tarry._codec import MAX_BYTES, MAX_DEPTH, Codec, encode_by_value
from tarry._errors import InvalidArgument, TooLarge
from tests.codec import samples as s
from tests.codec.samples import DAY, ID, NEW_YORK, REPEATED, Cat, Dog, taking, through

pytestmark = pytest.mark.logic

COUNTED = s.Tally(start=1)
COUNTED.count = 5
LOOKS_TAGGED = {"$type": "Cat", "value": {"name": "a"}}

FORMS = [
    (int, -(10**40), -(10**40)),
    (float, 0.1, 0.1),
    (str, "a\0\u0e01\U0001f600", "a\0\u0e01\U0001f600"),
    (None, None, None),
    (Any, {"a": [1, 1.0, True, None]}, {"a": [1, 1.0, True, None]}),
    (bytes, b"\0\xff", "AP8="),
    (bytearray, bytearray(b"a"), "YQ=="),
    (date, DAY, "2030-01-31"),
    (time, time(9, 30, 0, 5), "09:30:00.000005"),
    (timedelta, timedelta(days=-1, microseconds=1), "-PT86399.999999S"),
    (datetime, datetime(2030, 1, 1, tzinfo=UTC), "2030-01-01T00:00:00+00:00"),
    (datetime, REPEATED, "2027-11-07T01:30:00-05:00[America/New_York]"),
    (datetime, REPEATED.replace(fold=0), "2027-11-07T01:30:00-04:00[America/New_York]"),
    (
        datetime,
        datetime(2027, 3, 14, 2, 30, tzinfo=NEW_YORK),  # a time that the clocks skip
        "2027-03-14T02:30:00-05:00[America/New_York]",
    ),
    (ZoneInfo, NEW_YORK, "America/New_York"),
    (Decimal, Decimal("1.10"), "1.10"),
    (UUID, ID, str(ID)),
    (Path, Path("a/b"), "a/b"),
    (s.Colour, s.Colour.RED, "red"),
    (s.Access, s.Access.READ | s.Access.WRITE, 3),
    (s.Corner, s.Corner.ORIGIN, "ORIGIN"),
    (Literal[1, True, s.Colour.RED], True, True),
    (Literal[1, True, s.Colour.RED], s.Colour.RED, "red"),
    (s.UserId, 3, 3),
    (Annotated[date, []], DAY, "2030-01-31"),
    (s.Nested, [[DAY, None]], [["2030-01-31", None]]),
    (s.Pair[date], (DAY, DAY), ["2030-01-31"] * 2),
    (tuple, (1, "a"), [1, "a"]),
    (tuple[()], (), []),
    (tuple[int, ...], (1, 2), [1, 2]),
    (frozenset[date], frozenset({DAY}), ["2030-01-31"]),
    (Sequence[int], [1], [1]),
    (Sequence[int] | None, (1,), {"$type": "tuple", "value": [1]}),
    (Iterable[int], {1}, {"$type": "set", "value": [1]}),
    (dict[int, str], {-1: "a"}, {"-1": "a"}),
    (Mapping[date, int], {DAY: 1}, {"2030-01-31": 1}),
    (dict[s.Size, int], {s.Size.SMALL: 2}, {"1": 2}),
    (dict[int | str, int], {1: 1, "1": 2}, [[1, 1], ["1", 2]]),
    (dict[Cat, int], {Cat("a"): 1}, [[{"name": "a"}, 1]]),
    (list[Cat], [Cat("a")], [{"name": "a"}]),
    (s.Box[date], s.Box(DAY), {"item": "2030-01-31"}),
    (s.DateBox[UUID], s.DateBox(DAY, ID), {"item": "2030-01-31", "label": str(ID)}),
    (s.Tree, s.Tree([s.Tree()]), {"children": [{"children": []}]}),
    (s.Tally, COUNTED, {"start": 1, "count": 5}),
    (s.Handmade, s.Handmade(1, 2), {"total": 3}),
    (s.Line, s.Line(Decimal(2)), {"type": "Line", "unitPrice": "2", "count": 1}),
    (s.Span, s.Span(DAY), {"start": "2030-01-31", "days": 1}),
    (s.Filter, {"since": DAY}, {"since": "2030-01-31"}),
    (float | int, 1, 1),
    (date | None, DAY, "2030-01-31"),
    (Cat | int, Cat("a"), {"name": "a"}),
    (UUID | str, str(ID), str(ID)),
    (UUID | str, ID, {"$type": "UUID", "value": str(ID)}),
    (float | s.Size, s.Size.SMALL, {"$type": "Size", "value": 1}),
    (Cat | Dog, Dog("a"), {"$type": "Dog", "value": {"name": "a"}}),
    (Cat | s.Kitten, s.Kitten("a"), {"$type": "Kitten", "value": {"name": "a", "weeks": 1}}),
    (list[int] | list[str], ["a"], ["a"]),
    (Cat | dict, {"name": "a"}, {"name": "a"}),
    (Cat | dict, LOOKS_TAGGED, {"$type": "dict", "value": LOOKS_TAGGED}),
]


@pytest.mark.parametrize(("annotation", "value", "form"), FORMS)
def test_a_value_is_stored_as_natural_json_and_comes_back_as_it_was(annotation, value, form):
    codec = Codec().value(annotation)
    data = codec.encode(value, "it")
    assert json.loads(data) == form
    for back in (codec.decode(data, "it"), through(annotation, value)):
        assert (back, repr(back)) == (value, repr(value))


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (float, 2, 2.0),
        (int, s.Size.SMALL, 1),
        (str, type("Markup", (str,), {})("a"), "a"),
        (dict[str, int], defaultdict(int, a=1), {"a": 1}),
        (tuple[date, int], s.Span(DAY), (DAY, 1)),
    ],
)
def test_an_equal_value_of_a_related_type_comes_back_as_the_annotated_one(
    annotation, value, expected
):
    assert repr(through(annotation, value)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (date, "31/02/2026", "must be a date, got '31/02/2026'"),
        (date, REPEATED, "must be a date, got the datetime"),
        (datetime, DAY, "must be a datetime, got the date"),
        (time, time(9, tzinfo=NEW_YORK), "is a time whose zone has no fixed offset"),
        (int, True, "must be an int, got True"),
        (int, 1.5, "must be an int, got 1.5"),
        (int | None, "1", "must be an int or None, got '1'"),
        (bool, 1, "must be a bool"),
        (float, 2**53 + 1, "must be a float, got 9007199254740993, which no float equals"),
        (Decimal, 0.1, "must be a Decimal"),
        (str, "a\ud800", "is not valid Unicode"),
        (Path, Path("\udcff"), "is not valid Unicode"),
        (dict[str, int], {1: 1}, "has a key that must be a str"),
        (Any, {"a": [1j]}, "at ['a'][0] is a complex, which tarry cannot store: register"),
        (Any, range(2), "is a range, which tarry cannot store: convert it to a list"),
        (Decimal, True, "must be a Decimal, got True"),
        (float, Decimal("0.1"), "must be a float"),
        (str, None, "must be a str, got None"),
        (s.Colour, "red", "must be a Colour"),
        (Literal[1], True, "must be 1, got True"),
        (list[int], (1,), "must be a list"),
        (Sequence[str], "abc", "must be a list or a tuple"),
        (tuple[int, int], (1,), "must be a tuple of length 2"),
        (list[Cat] | None, [Cat("a"), Cat(1)], "at [1].name must be a str, got 1"),
        (Cat, s.Kitten("a"), "must be a Cat, got its subclass Kitten"),
        (s.Box[int], s.Box("a"), "at .item must be an int"),
        (s.Doubling, s.Doubling(1), "at .number would not come back equal"),
        (s.Line, s.Line(Decimal(1), 0), "at .count breaks its constraint"),
        (s.Filter, {}, "lacks the field 'since'"),
        (s.Filter, {"sinse": DAY}, "has a field 'sinse' that Filter lacks; did you mean 'since'?"),
    ],
)
def test_a_value_that_would_not_come_back_is_refused(annotation, value, message):
    with pytest.raises(InvalidArgument) as caught:
        taking(annotation).encode((value,), {})
    assert str(caught.value).startswith(f"f(): 'x' {message}")


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (datetime, '"2030-01-01T00:00:00.000Z"', datetime(2030, 1, 1, tzinfo=UTC)),
        (datetime, '"2027-11-07T06:30:00Z[America/New_York]"', REPEATED),
        (datetime, '"2030-01-01T09:00:00"', datetime(2030, 1, 1, 9)),
        (date | datetime, '"2030-01-31"', DAY),
        (Decimal, "19.99", Decimal("19.99")),
        (Decimal | None, "5", Decimal(5)),
        (float, "1", 1.0),
        (date | UUID, '"2030-01-31"', DAY),
        (Cat | s.Kitten, '{"name": "a", "weeks": 2}', s.Kitten("a", 2)),
        (s.Span, '["2030-01-31", 2]', s.Span(DAY, 2)),
        (s.Tree, "{}", s.Tree()),
    ],
)
def test_json_from_another_language_decodes(annotation, text, value):
    assert repr(taking(annotation).decode(f'{{"x": {text}}}'.encode())[1]["x"]) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "data", "message"),
    [
        (int, "4711", "must be an int, got a string"),
        (date, "4711", "must be a date, written like '2030-01-31'"),
        (datetime, "4711-01-01", "must be a datetime"),
        (datetime, "2030-01-01T00:00:00Z[Mars/4711]", "time zone that this host does not know"),
        (Decimal, "NaN", "must be a Decimal"),
        (Decimal, 0.4711471147114711, "write it as a string"),
        (s.Colour, "4711", "must be a Colour: 'red' or 'blue'"),
        (dict[str, int], {"4711": "4711"}, r"at \[...\] must be an int"),
        (dict[int, int], {"x4711": 1}, "has a key that must be an int"),
        (s.Doubling, {"number": -4711}, "refused by Doubling, with ValueError"),
        (Cat, {"nmae": "4711"}, "did you mean 'name'"),
        (Cat | Dog, {"name": "4711"}, "could be Cat or Dog; say which"),
        (Cat | Dog, {"$type": "Fish", "value": "4711"}, "must be a Cat or a Dog"),
        (set[Any], [[4711]], "hashable"),
    ],
)
def test_a_decoding_error_names_the_parameter_and_never_shows_the_value(annotation, data, message):
    signature = taking(annotation)
    for step in (signature.normalize, signature.decode):
        with pytest.raises(InvalidArgument, match=f"'x' .*{message}") as caught:
            step(json.dumps({"x": data}).encode())
        assert "4711" not in str(caught.value)
        assert caught.value.__context__ is None


@pytest.mark.parametrize("annotation", [Cat, Cat | int])
def test_a_stored_result_outlives_a_field_but_not_a_change_of_type(annotation):
    codec = Codec().value(annotation)
    assert codec.decode(b'{"name": "a", "removed": 1}', "it") == Cat("a")
    with pytest.raises(InvalidArgument, match=r"^it at \.name must be a str, got an integer$"):
        codec.decode(b'{"name": 1}', "it")


def nest(depth, width=1):
    value = []
    for _ in range(depth - 1):
        value = [value] * width
    return value


def cycle():
    tree = s.Tree()
    tree.children.append(tree)
    return tree


@pytest.mark.parametrize(
    ("annotation", "make"),
    [
        (str, lambda: "a" * MAX_BYTES),
        (str, lambda: "\u0e01" * (MAX_BYTES // 2)),
        (bytes, lambda: bytes(MAX_BYTES * 2)),
        (int, lambda: 10**5000),
        (list[int], lambda: [0] * MAX_BYTES * 2),
        (Any, lambda: nest(MAX_DEPTH + 1)),
        (Any, lambda: nest(5000)),
        (Any, lambda: nest(50, width=20_000)),  # small in memory, endless as JSON
        (s.Nested, lambda: nest(MAX_DEPTH + 1)),
        (s.Tree, cycle),
    ],
)
def test_a_value_past_a_limit_is_refused(annotation, make):
    with pytest.raises(TooLarge, match=r"^f\(\): 'x' "):
        taking(annotation).encode((make(),), {})
    with pytest.raises(TooLarge, match=r"^the result "):
        Codec().value(annotation).encode(make(), "the result")


def test_a_value_at_a_limit_is_stored():
    assert through(Any, nest(MAX_DEPTH)) == through(s.Nested, nest(MAX_DEPTH)) == nest(MAX_DEPTH)
    assert len(taking(str).encode(("a" * (MAX_BYTES - 8),), {})) == MAX_BYTES
    assert len(Codec().value(str).encode("a" * MAX_BYTES, "it", limit=8 * MAX_BYTES)) > MAX_BYTES


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000, MAX_BYTES])
def test_json_past_a_limit_is_refused(depth):
    with pytest.raises(TooLarge):
        taking(Any).normalize(b'{"x":' + b"[" * depth + b"]" * depth + b"}")


@pytest.mark.parametrize(
    ("annotation", "one", "other"),
    [
        (dict[str, int], {"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (dict[Cat, int], {Cat("a"): 1, Cat("b"): 2}, {Cat("b"): 2, Cat("a"): 1}),
        (set[int], {0, 8}, {8, 0}),
        (float, 1, 1.0),
        (Any, [0.0, 2.0], [-0.0, 2]),
        (Decimal, Decimal("100"), Decimal("1.000E+2")),
        (Decimal, Decimal("0.00"), Decimal("-0")),
    ],
)
def test_equal_values_share_a_key(annotation, one, other):
    codec = Codec().value(annotation)
    assert codec.key(one, "it") == codec.key(other, "it")


@pytest.mark.parametrize(
    ("annotation", "one", "other"),
    [
        (Any, 1, True),
        (Any, 1, "1"),
        (UUID | str, ID, str(ID)),
        (Cat | Dog, Cat("a"), Dog("a")),
        (Decimal, Decimal(10), Decimal(100)),
        (Decimal, Decimal(10**40), Decimal(10**40 + 1)),
        (datetime, REPEATED, REPEATED.replace(fold=0)),
        (datetime, REPEATED, REPEATED.astimezone(timezone(timedelta(hours=-5)))),
    ],
)
def test_values_that_a_function_can_tell_apart_have_different_keys(annotation, one, other):
    codec = Codec().value(annotation)
    assert codec.key(one, "it") != codec.key(other, "it")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime, REPEATED),
        (dict[int, set[UUID]], {1: {ID}}),
        (tuple[Decimal, bytes, s.Colour, Path], (Decimal("1.0"), b"a", s.Colour.RED, Path("a"))),
        (list[s.Box[date]], [s.Box(DAY)]),
        (s.Span, s.Span(DAY)),
    ],
)
def test_an_argument_sent_by_name_decodes_by_its_annotation(annotation, value):
    data = encode_by_value({"x": value}, "f()")
    assert repr(taking(annotation).decode(data)[1]["x"]) == repr(value)


@pytest.mark.parametrize("value", [object(), 1j, {1j: 1}, cycle()])
def test_an_argument_that_cannot_be_sent_by_name_is_refused(value):
    with pytest.raises((InvalidArgument, TooLarge), match=r"^f\(\): 'x' "):
        encode_by_value({"x": [value]}, "f()")

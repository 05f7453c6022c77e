"""Annotations are generated too, each with a strategy for its values."""

import contextlib
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import PurePosixPath
from typing import Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tarry._codec import Codec, needs_format_2, without_mark
from tarry._errors import InvalidArgument
from tests.codec.samples import NEW_YORK, Box, Cat, Colour, Dog, Size, taking

pytestmark = pytest.mark.logic

quick = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)

TEXT = st.sampled_from(["", "a", "red", "1", "$type", "value", "Cat", "2030-01-31", "\0\u0e01"])
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
HASHABLE = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | TEXT
    | st.binary(max_size=4)
    | st.dates()
    | (st.times() | st.datetimes()).map(lambda it: it.replace(fold=0))
    | st.timedeltas()
    | st.decimals(allow_nan=False)
    | st.uuids()
    | st.ip_addresses()
    | st.builds(PurePosixPath, TEXT)
    | st.sampled_from([*Colour, *Size])
    | st.builds(Cat, TEXT),
    lambda inner: st.lists(inner, max_size=2).map(tuple) | st.frozensets(inner, max_size=1),
    max_leaves=3,
)
TAGS = st.sampled_from(["tuple", "pairs", "float", "json", "list", "Cat", "date", "model state"])
ORDINARY = st.recursive(
    HASHABLE,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner, inner)
        | st.sets(HASHABLE, max_size=1)
        | st.dictionaries(
            TEXT | HASHABLE.filter(lambda it: not isinstance(it, str)), inner, max_size=2
        )
        | st.fixed_dictionaries({"$type": TAGS, "value": inner})
        | st.builds(Box, inner)
    ),
    max_leaves=5,
)
ZONES = st.sampled_from([UTC, NEW_YORK, ZoneInfo("Australia/Lord_Howe")])
LEAVES = st.sampled_from(
    [
        (type(None), st.none()),
        (bool, st.booleans()),
        (int, st.integers()),
        (float, st.floats(allow_nan=False)),
        (datetime, st.datetimes()),
        (IPv4Address, st.ip_addresses(v=4)),
        (str, TEXT),
        (bytes, st.binary(max_size=4)),
        (date, st.dates()),
        (time, st.times()),
        (timedelta, st.timedeltas()),
        (datetime, st.datetimes(datetime(1800, 1, 1), datetime(2200, 1, 1), timezones=ZONES)),
        (Decimal, st.decimals(allow_nan=False)),
        (UUID, st.uuids()),
        (Colour, st.sampled_from(Colour)),
        (Size, st.sampled_from(Size)),
        (Literal["a", 1], st.sampled_from(["a", 1])),
        (Cat, st.builds(Cat, TEXT)),
        (Dog, st.builds(Dog, TEXT)),
    ]
)


def containing(inner):
    def two(one, other):
        return st.sampled_from(
            [
                (one[0] | other[0], one[1] | other[1]),
                (tuple[one[0], other[0]], st.tuples(one[1], other[1])),
            ]
        )

    def one(key, item):
        items = st.lists(item[1], max_size=2)
        return st.sampled_from(
            [
                (list[item[0]], items),
                (Sequence[item[0]], items | items.map(tuple)),
                (Box[item[0]], st.builds(Box, item[1])),
                (dict[key[0], item[0]], st.dictionaries(key[1], item[1], max_size=2)),
                (frozenset[key[0]], st.frozensets(key[1], max_size=2)),
            ]
        )

    pairs = st.tuples(inner, inner).flatmap(lambda pair: two(*pair))
    return pairs | st.tuples(LEAVES, inner).flatmap(lambda pair: one(*pair))


TYPED = st.recursive(
    LEAVES | st.sampled_from([(Any, JSON), (Any, ORDINARY)]), containing, max_leaves=5
)


@quick
@given(TYPED, st.data())
def test_what_goes_in_comes_out_and_keeps_its_key(typed, data):
    annotation, values = typed
    value, other = data.draw(values), data.draw(values)
    app = Codec()
    codec, signature = app.value(annotation), taking(annotation, app)
    stored = signature.encode((value,), {})
    key = codec.key(value, "it")
    for back in (codec.decode(codec.encode(value, "it"), "it"), signature.decode(stored)[1]["x"]):
        assert back == value
        assert codec.key(back, "it") == key
    assert without_mark(signature.key(stored)) == b'{"x":' + without_mark(key) + b"}"
    assert value == other or codec.key(other, "it") != key


@pytest.mark.slow
@quick
@given(TYPED, TYPED.flatmap(lambda typed: typed[1]))
def test_a_value_of_any_other_type_is_refused_or_comes_back_equal(typed, value):
    signature = taking(typed[0])
    try:
        stored = signature.encode((value,), {})
    except InvalidArgument:
        return
    assert signature.decode(stored)[1]["x"] == value


@pytest.mark.slow
@quick
@given(TYPED, JSON)
def test_any_json_is_refused_or_decodes_to_the_annotated_type(typed, data):
    signature, decoded = taking(typed[0]), None
    with contextlib.suppress(InvalidArgument):
        decoded = signature.decode(msgspec.json.encode({"x": data}))
    if decoded:
        assert signature.decode(signature.encode(*decoded)) == decoded


@quick
@given(ORDINARY, ORDINARY)
def test_a_value_with_no_annotation_comes_back_with_the_same_types(value, other):
    signature = taking(Any)
    stored = signature.encode((value,), {})
    assert repr(signature.decode(stored)[1]["x"]) == repr(value)
    assert signature.normalize(stored) == stored
    assert value == other or signature.key(stored) != signature.key(signature.encode((other,), {}))
    if not needs_format_2(stored):
        assert repr(msgspec.json.decode(stored)["x"]) == repr(value)


@quick
@given(TYPED, TAGS, JSON)
def test_any_tag_is_refused_or_decodes(typed, tag, data):
    signature = taking(typed[0])
    text = b'{"$format":2e999,"x":%b}' % msgspec.json.encode({"$type": tag, "value": data})
    try:
        decoded = signature.decode(text)
    except InvalidArgument:
        return
    assert signature.decode(signature.normalize(text)) == decoded

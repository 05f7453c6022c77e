"""What the first release stored and what it reads. Never regenerate format_1.json."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
import pytest

from tarry._codec import Codec, ValueCodec, encode_by_value, needs_format_2, without_mark
from tarry._codec.annotations import AnnotationScope
from tests.codec.format_1_cases import CALLS, SENT, TAGGED, loose_defaults, untyped

pytestmark = pytest.mark.logic

RELEASED = json.loads(Path(__file__).with_name("format_1.json").read_text())


@pytest.mark.parametrize("name", CALLS)
def test_a_value_of_the_first_release_keeps_its_bytes_and_keys(name):
    (function, value), codec = CALLS[name], Codec()
    signature = codec.signature(function, "f")
    single, arguments = codec.value(signature.annotation("x")), signature.encode((value,), {})
    assert RELEASED[name] == {
        "arguments": arguments.decode(),
        "call_key": signature.key(arguments).decode(),
        "value": single.encode(value, "it").decode(),
        "key": single.key(value, "it").decode(),
        "repr": repr(signature.decode(arguments)[1]["x"]),
    }
    assert repr(single.decode(single.encode(value, "it"), "it")) == RELEASED[name]["repr"]
    assert signature.normalize(arguments) == arguments
    assert not needs_format_2(arguments)


@pytest.mark.parametrize("name", SENT)
def test_arguments_sent_by_name_keep_their_bytes(name):
    assert encode_by_value(SENT[name], "f()").decode() == RELEASED[name]["arguments"]


def test_passing_a_default_that_the_first_release_refused_is_the_same_call():
    for function, given in ((untyped, {"pair": ()}), (loose_defaults, {"note": None})):
        signature = Codec().signature(function, "f")
        assert signature.key(signature.encode((1,), given)) == b'{"x":1}'
    signature = Codec().signature(untyped, "f")
    assert signature.key(signature.encode((1, (2,)), {})) != b'{"x":1}'
    assert signature.key(signature.encode((1, (2,)), {}), ["x"]) == b'{"x":1}'


@pytest.mark.parametrize(("annotation", "default"), [(Any, ()), (str, None), (Decimal, 0)])
def test_such_a_default_stays_out_of_a_cache_key(annotation, default):
    codec = ValueCodec(Codec(), annotation, AnnotationScope({}, {}), default=default)
    assert codec.argument_key(default, "it") is None


def test_a_parser_that_does_not_know_the_mark_raises_rather_than_take_a_tag_for_a_dict():
    value = Codec().value(Any).encode((1, 2), "it")
    arguments = Codec().signature(untyped, "f").encode(((1, 2),), {})
    for data, shown in ((value, TAGGED), (arguments, {"x": TAGGED})):
        assert needs_format_2(data)
        with pytest.raises(msgspec.ValidationError, match="out of range"):
            msgspec.json.decode(data)
        assert msgspec.json.decode(without_mark(data)) == shown

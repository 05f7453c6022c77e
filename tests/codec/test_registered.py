import asyncio
import threading
from dataclasses import dataclass
from datetime import date, datetime
from fractions import Fraction
from typing import Any

import pytest

from tarry._codec import Codec, MissingReference
from tarry._errors import ConfigError, InvalidArgument
from tests.codec.samples import DAY, ID, Box, Cat, taking, through

pytestmark = pytest.mark.logic


class Row:
    def __init__(self, id):
        self.id = id


class SpecialRow(Row):
    pass


@dataclass(frozen=True)
class Visit:
    row: Row

    def __post_init__(self):
        assert isinstance(self.row, Row)


def referring(load):
    codec = Codec()
    codec.reference(Row, lambda row: row.id, load)
    return codec


def test_a_codec_wins_at_any_depth_even_if_registered_after_first_use():
    codec = Codec()
    signature, result = taking(list[Box[Cat]], codec), codec.value(Cat)
    assert signature.encode(([Box(Cat("a"))],), {}) == b'{"x":[{"item":{"name":"a"}}]}'
    assert result.decode(b'{"name":"a"}', "it") == Cat("a")
    codec.register(Cat, lambda cat: cat.name, lambda name: Cat(name))
    assert signature.encode(([Box(Cat("a"))],), {}) == b'{"x":[{"item":"a"}]}'
    assert result.decode(b'"a"', "it") == Cat("a")


def test_a_codec_may_dump_whatever_its_load_is_annotated_to_take():
    def load(parts: tuple[date, int]):
        return Row(parts)

    codec = Codec()
    codec.register(Row, lambda row: row.id, load)
    assert through(Row | None, Row((DAY, 1)), codec).id == (DAY, 1)
    with pytest.raises(InvalidArgument, match=r"'x' is a Row whose dump\[0\] must be a date"):
        through(Row, Row((1, 1)), codec)


def test_a_codec_can_allow_naive_datetimes():
    codec = Codec()
    codec.register(datetime, datetime.isoformat, datetime.fromisoformat)
    assert through(datetime, datetime(2030, 1, 1), codec) == datetime(2030, 1, 1)


def test_a_codec_that_loses_something_is_caught():
    codec = Codec()
    codec.register(Fraction, float, Fraction)
    codec.register(Row, lambda row: row.id, Row)
    assert through(Fraction, Fraction(1, 2), codec) == Fraction(1, 2)
    for annotation, value in ((Fraction, Fraction(1, 3)), (Row, SpecialRow(1))):
        with pytest.raises(InvalidArgument, match="'x' would not come back equal"):
            through(annotation, value, codec)


def test_only_a_class_can_be_registered():
    with pytest.raises(ConfigError, match="takes a class"):
        Codec().register(list[int], list, list)


@pytest.mark.parametrize("id", [7, "7", ID, str(ID), (1, ID, ("a", DAY))])
def test_an_id_reaches_an_unannotated_load_as_what_it_was(id):
    assert repr(through(SpecialRow, SpecialRow(id), referring(SpecialRow)).id) == repr(id)


def test_a_reference_is_loaded_only_by_decoding_and_afresh_each_time():
    loads = []

    def load(id: int):
        loads.append(id)
        return Row(id)

    signature = taking(set[Visit] | int, referring(load))
    data = signature.encode(({Visit(Row(7))},), {})
    signature.normalize(data)
    assert signature.key(data) == data == b'{"x":[{"row":7}]}'
    assert loads == []
    for _ in range(2):
        [visit] = signature.decode(data)[1]["x"]
        assert visit.row.id == 7
    assert loads == [7, 7]


def test_an_object_without_an_id_is_refused():
    with pytest.raises(InvalidArgument, match="'x' is a Row with no id yet"):
        through(Row, Row(None), referring(Row))


def test_a_row_that_is_gone_is_reported():
    with pytest.raises(MissingReference, match=r"f\(\): 'x' refers to a Row that no longer exists"):
        through(list[Row | None], [Row(7)], referring(lambda id: None))


@pytest.mark.parametrize("error", [OSError("down"), ValueError("odd"), RecursionError()])
def test_an_error_in_load_is_passed_on_unchanged(error):
    def load(id: Any):
        raise error

    with pytest.raises(type(error)) as caught:
        through(Visit | Cat, Visit(Row(7)), referring(load))
    assert caught.value is error


def test_an_async_load_works_in_sync_and_async_jobs():
    async def load(id: int):
        await asyncio.sleep(0)
        return Row(id)

    codec = referring(load)
    signature = taking(Row, codec)
    assert signature.decode(b'{"x": 7}')[1]["x"].id == 7
    assert asyncio.run(signature.adecode(b'{"x": 7}'))[1]["x"].id == 7
    assert asyncio.run(codec.value(Row).adecode(b"7", "it")).id == 7


def test_a_blocking_load_stays_off_the_event_loop():
    signature = taking(Row, referring(lambda id: Row(threading.get_ident())))
    assert asyncio.run(signature.adecode(b'{"x": 7}'))[1]["x"].id != threading.get_ident()

import subprocess
import sys
from datetime import date, datetime
from ipaddress import IPv4Address
from typing import Annotated, Any, Generic, Literal, TypeVar

import pydantic
import pytest
from pydantic import AwareDatetime, BaseModel, Field, HttpUrl, RootModel, SecretStr

from tarry._codec import Codec
from tarry._errors import InvalidArgument
from tests.codec.samples import DAY, REPEATED, Cat, Colour, taking, through

pytestmark = pytest.mark.logic

T = TypeVar("T")


class Booking(BaseModel):
    seats: int = Field(1, gt=0, alias="seatCount")
    at: AwareDatetime | None = None
    site: HttpUrl | None = None
    host: IPv4Address | None = None
    pets: list[Cat] = Field(default_factory=list)
    follows: "Booking | None" = None
    _note: str = ""


class Page(BaseModel, Generic[T], extra="allow"):
    items: list[T]


class Card(BaseModel):
    kind: Literal["card"]


class Cash(BaseModel):
    kind: Literal["cash"]


class Login(BaseModel):
    password: SecretStr


@pydantic.dataclasses.dataclass
class Room:
    day: date
    beds: int = Field(default=1, gt=0)


@pytest.mark.parametrize(
    "value",
    [
        Booking(seatCount=2, at=REPEATED, follows=Booking(pets=[Cat("a")])),
        Booking(site="https://example.org/", host="192.0.2.1"),
        Page[date](items=[DAY], cursor="a"),
        RootModel[list[date]]([DAY]),
        Room(DAY),
    ],
)
def test_a_model_comes_back_as_it_was(value):
    back = through(type(value), value)
    assert (back, repr(back)) == (value, repr(value))


class Event(BaseModel):
    meta: dict[str, Any] = {}
    at: datetime | None = None
    note: str = None


class Signup(Event):
    user: int = 1


class Log(BaseModel):
    events: list[Event]


class Painted(BaseModel, use_enum_values=True):
    colour: Colour


class Parsed(BaseModel):
    tags: Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))] = ()
    settings: pydantic.Json[list[int]] = None
    blob: pydantic.Base64Bytes = b""
    cents: int = Field(0, ge=0)

    @pydantic.field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


class Words(RootModel[Annotated[list[str], pydantic.BeforeValidator(str.split)]]):
    pass


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Event, Event(meta={"on": DAY}, at=datetime(2030, 1, 1))),
        (Event, Event().model_copy(update={"note": None})),
        (Log, Log(events=[Event(), Signup()])),
        (Painted, Painted(colour=Colour.RED)),
        (Parsed, Parsed(tags="a,b")),
        (Parsed, Parsed(settings="[1]", blob=b"YQ==")),
        (Parsed, Parsed(cents=2)),
        (Words, Words("a b")),
        (Page[Card], Page(items=[Card(kind="card")], cursor=(1,))),
        (Page, Page[Card](items=[Card(kind="card")])),
        (Booking, Booking(site="https://example.org/", host="192.0.2.1")),
    ],
)
def test_every_valid_model_comes_back_equal_with_or_without_an_annotation(annotation, value):
    for declared in (annotation, annotation | None, Any):
        back, signature = through(declared, value), taking(declared)
        assert (back, back.model_fields_set) == (value, value.model_fields_set)
        assert signature.key(signature.encode((back,), {})) == signature.key(
            signature.encode((value,), {})
        )
    dumped = value.model_dump(warnings=False)
    assert through(Any, dumped) == dumped


@pytest.mark.parametrize(
    "value", [Parsed.model_construct(cents=-1), Painted.model_construct(colour="green")]
)
def test_a_model_that_validation_cannot_have_made_is_refused(value):
    with pytest.raises(InvalidArgument, match=r"^f\(\): 'x' at \.(cents|colour) "):
        through(type(value), value)


def test_a_naive_datetime_is_refused_where_the_annotation_asks_for_a_zone():
    with pytest.raises(InvalidArgument, match="must have a time zone"):
        through(AwareDatetime, datetime(2030, 1, 1))


def test_unset_fields_stay_unset_and_do_not_change_the_key():
    assert through(Booking, Booking(at=None)).model_fields_set == {"at"}
    codec = Codec().value(Booking)
    assert codec.key(Booking(at=None), "it") == codec.key(Booking(), "it")


def test_a_default_that_was_changed_in_place_is_stored():
    booking = Booking()
    booking.pets.append(Cat("a"))
    assert through(Booking, booking).pets == [Cat("a")]


def test_json_from_elsewhere_may_use_aliases_and_discriminators():
    assert taking(Booking).decode(b'{"x": {"seatCount": 3}}')[1]["x"].seats == 3
    assert taking(Card | Cash).decode(b'{"x": {"kind": "cash"}}')[1]["x"] == Cash(kind="cash")


def test_a_model_is_validated_without_showing_the_value():
    with pytest.raises(InvalidArgument) as caught:
        taking(Booking).normalize(b'{"x": {"seats": -4711}}')
    assert str(caught.value) == "f(): 'x' at .seats fails Booking's validation (greater_than)"
    with pytest.raises(InvalidArgument, match="greater_than"):
        taking(Booking).encode((Booking.model_construct(seats=0),), {})
    with pytest.raises(InvalidArgument, match="refused by Room"):
        Codec().value(Room).decode(b'{"day": "2030-01-31", "beds": 0}', "it")


def test_private_attributes_are_not_dropped_silently():
    booking = Booking()
    booking._note = "a"
    assert through(Booking, booking)._note == "a"
    booking._note = object()
    with pytest.raises(InvalidArgument, match="private attributes"):
        through(Booking, booking)


def test_a_secret_is_stored_only_once_a_codec_is_registered_for_it():
    codec, login = Codec(), Login(password="open sesame")
    with pytest.raises(InvalidArgument, match=r"at \.password would not come back equal"):
        through(Login, login, codec)
    codec.register(SecretStr, SecretStr.get_secret_value, lambda text: SecretStr(text))
    assert through(Login, login, codec) == login


@pytest.mark.slow
def test_pydantic_is_not_imported_for_an_application_that_does_not_use_it():
    program = (
        "import sys, tarry._codec as c, tests.codec.samples as s;"
        "c.Codec().value(s.Cat).encode(s.Cat('a'), 'it');"
        "sys.exit('pydantic' in sys.modules)"
    )
    root = __file__.rpartition("tests")[0]
    assert subprocess.run([sys.executable, "-c", program], cwd=root).returncode == 0

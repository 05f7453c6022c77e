"""Types for the codec's tests. Their annotations are strings, as in many applications."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Generic, NamedTuple, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
from typing_extensions import TypeAliasType

from tarry._codec import Codec

T = TypeVar("T")
UserId = NewType("UserId", int)
Nested = TypeAliasType("Nested", "date | list[Nested | None]")
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))

DAY = date(2030, 1, 31)
ID = UUID(int=7)
NEW_YORK = ZoneInfo("America/New_York")
REPEATED = datetime(2027, 11, 7, 1, 30, tzinfo=NEW_YORK, fold=1)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Size(enum.IntEnum):
    SMALL = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Corner(enum.Enum):
    ORIGIN = (0, 0)


@dataclass(frozen=True)
class Cat:
    name: str


@dataclass(frozen=True)
class Dog:
    name: str


@dataclass(frozen=True)
class Kitten(Cat):
    weeks: int = 1


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class DateBox(Box[date], Generic[T]):
    label: T


@dataclass
class Tree:
    children: list[Tree] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Tally:
    start: int
    count: int = field(init=False, default=0)


@dataclass(init=False)
class Handmade:
    total: int

    def __init__(self, one, other):
        self.total = one + other


@dataclass
class Doubling:
    number: int

    def __post_init__(self):
        if self.number < 0:
            raise ValueError(f"{self.number} is negative")
        self.number *= 2


class Line(msgspec.Struct, rename="camel", tag=True):
    unit_price: Decimal
    count: Annotated[int, msgspec.Meta(gt=0)] = 1
    note: str | msgspec.UnsetType = msgspec.UNSET


class Span(NamedTuple):
    start: date
    days: int = 1


class Filter(TypedDict):
    since: date
    colour: NotRequired[Colour]


def taking(annotation, codec=None):
    """The signature of `def f(x: annotation)`."""

    def f(x): ...

    f.__annotations__["x"] = annotation
    return (codec or Codec()).signature(f, "f")


def through(annotation, value, codec=None):
    signature = taking(annotation, codec)
    data = signature.encode((value,), {})
    signature.normalize(data)
    return signature.decode(data)[1]["x"]

"""Calls that the first release accepted. format_1.json has the bytes that it made for each."""

import enum
from collections import OrderedDict
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from ipaddress import IPv4Address
from typing import Any

import pydantic

from tests.codec.samples import DAY, ID, REPEATED, Box, Cat, Dog, Size, Span

TAGGED = {"$type": "tuple", "value": [1, 2]}


class Shade(enum.StrEnum):
    DARK = "dark"


class Host(pydantic.BaseModel, extra="allow"):
    address: IPv4Address | None = None
    since: pydantic.NaiveDatetime | None = None


def untyped(x, pair=(), day=DAY): ...


def loose_defaults(x: int, note: str = None, price: Decimal = 0): ...  # noqa: RUF013


def typed(annotation):
    def function(x): ...

    function.__annotations__["x"] = annotation
    return function


# By name: a function, and the value of its parameter `x`.
CALLS = {
    "plain JSON": (untyped, {"b": [1, 2.0, None, True], "a": "\0"}),
    "a dict like a tag": (untyped, TAGGED),
    "a dict like a class's tag": (untyped, {"$type": "tests.codec.samples:Cat", "value": {}}),
    "a dict like pairs": (typed(dict), {"$type": "pairs", "value": [[1, 2]]}),
    "a dict like NaN": (typed(dict[str, Any]), {"$type": "float", "value": "NaN"}),
    "a list like the mark": (untyped, [{"$format": 2e300}, TAGGED]),
    "text like the mark": (untyped, '[{"$format":2e999},1]'),
    "a dict like a tag in a union": (typed(int | dict), {"$type": "int", "value": 1}),
    "a dict like a tag in a field": (typed(Box), Box(TAGGED)),
    "defaults that were refused": (loose_defaults, 1),
    "an enum as a key": (untyped, {Shade.DARK: 1}),
    "an OrderedDict": (typed(dict), OrderedDict(b=1, a=2)),
    "an int that a Decimal would take": (typed(Decimal | float), 0),
    "a float that an int would take": (typed(list[int] | list[float]), [1.0]),
    "a date that an untyped list would take": (typed(list | list[date]), [DAY]),
    "a tuple that Any would take": (typed(Any | tuple[int, ...]), (1,)),
    "a sequence": (typed(Sequence[Size]), (Size.SMALL,)),
    "a union of classes": (typed(Cat | Dog), Dog("a")),
    "a set of decimals": (typed(frozenset[Decimal]), frozenset({Decimal("1.50")})),
    "an aware datetime": (typed(pydantic.AwareDatetime), REPEATED),
    "a model": (typed(Host), Host(address="192.0.2.1", since="2030-01-31T09:00", more=TAGGED)),
}

SENT = {
    "sent values": {"day": DAY, "pair": (ID, Decimal("1.0")), "by_id": {7: Span(DAY)}},
    "a sent dict like a tag": {"x": TAGGED},
}

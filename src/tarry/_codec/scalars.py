"""Nodes for values that have no parts."""

import enum
import ipaddress
import math
import pathlib
import re
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from tarry._codec.nodes import (
    LimitExceeded,
    Mismatch,
    Node,
    UnsupportedType,
    Walk,
    describe,
    join_with_or,
    tag_of,
    with_article,
)

# Python and msgspec both stop converting between text and int at 4,300 digits.
MAX_DIGITS = 4200
_INT_BOUND = 10**MAX_DIGITS
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_DECIMAL_NOT_FINITE = re.compile(r"-?(Infinity|s?NaN[0-9]*)")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ZONE_NAME = re.compile(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}", re.ASCII)


class ExactNode(Node):
    """None and bool."""

    plain = native = True

    def __init__(self, type_: type, name: str, expected: str) -> None:
        self.name, self.expected, self.types = name, expected, (type_,)
        self._kinds = self.verbatim = frozenset(self.types)

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if type(value) not in self.verbatim:
            return self.dump_other(value, walk, depth)
        return value

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if type(data) not in self.verbatim:
            return self.load_other(data, walk, depth)
        return data


class IntNode(ExactNode):
    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if type(value) is not int:
            if not issubclass(type(value), int) or type(value) is bool:
                return self.dump_other(value, walk, depth)
            value = int.__index__(value)
        if value.bit_length() > 64:
            if abs(value) >= _INT_BOUND:
                raise LimitExceeded(f"holds an int of more than {MAX_DIGITS:,} digits")
            walk.count_bytes(value.bit_length() // 4)
        return value

    def convert(self, value: Any) -> Any:
        whole = isinstance(value, float) and value.is_integer()
        if isinstance(value, Decimal) and value.is_finite() and value.adjusted() < MAX_DIGITS:
            whole = value == value.to_integral_value()
        return int(value) if whole else value


class StrNode(ExactNode):
    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if type(value) is not str:
            if not issubclass(type(value), str):
                return self.dump_other(value, walk, depth)
            value = str.__str__(value)
        walk.count_bytes(len(value))
        if not value.isascii() and (found := _SURROGATE.search(value)):
            raise Mismatch(
                f"is not valid Unicode: it has a lone surrogate at index {found.start()}; "
                "pass undecodable text as bytes"
            )
        return value


class FloatNode(Node):
    name, expected, types = "float", "a float", (float, int)
    plain = native = True
    _kinds = frozenset(types)

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if isinstance(value, float):
            number = float(value)
            if not math.isfinite(number):
                if not walk.extended:
                    raise Mismatch(f"must be a finite number, got {number}")
                return walk.tagged(self.name, str(Decimal(number)).replace("-NaN", "NaN"))
        elif not isinstance(value, int) or isinstance(value, bool):
            return self.dump_other(value, walk, depth)
        elif value.bit_length() > 1023 or (number := float(value)) != value:
            raise Mismatch(f"must be a float, got {describe(value)}, which no float equals")
        return int(number) if walk.canonical and number.is_integer() else number

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if type(data) is float or (type(data) is int and data.bit_length() <= 1023):
            return float(data)
        text = data["value"] if walk.tags and tag_of(data) == self.name else None
        if type(text) is str and text in _NOT_FINITE:
            return _NOT_FINITE[text]
        return self.load_other(data, walk, depth)

    def convert(self, value: Any) -> Any:
        exact = (
            isinstance(value, Decimal)
            and value.is_finite()
            and Decimal.from_float(float(value)) == value
        )
        return float(value) if exact else value


NONE = ExactNode(NoneType, "None", "None")
BOOL = ExactNode(bool, "bool", "a bool")
INT = IntNode(int, "int", "an int")
STR = StrNode(str, "str", "a str")
FLOAT = FloatNode()


class TextNode(Node):
    """A value stored as a string, by default the one that msgspec writes."""

    _kinds = frozenset({str})

    def __init__(
        self,
        type_: type,
        example: str = "",
        write: Callable[[Any], str] = msgspec.to_builtins,
        read: Callable[[str], Any] | None = None,
    ) -> None:
        self.name, self.expected, self.types = (
            type_.__name__,
            with_article(type_.__name__),
            (type_,),
        )
        self.example, self.write = example, write
        self.read = read or (lambda text: msgspec.convert(text, type_))
        self.native = read is None

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if type(value) is self.types[0]:
            return STR.dump(self.write(value), walk, depth)
        # An instance of a subclass is accepted if it decodes as equal.
        if isinstance(value, self.types):
            try:
                text = self.write(value)
                if self.read(text) == value:
                    return STR.dump(text, walk, depth)
            except (TypeError, ValueError):
                pass
        return self.dump_other(value, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if type(data) is not str:
            return self.load_other(data, walk, depth)
        try:
            return self.read(data)
        except (ValueError, ArithmeticError, msgspec.ValidationError):
            raise Mismatch(f"must be {self.expected}, written like {self.example!r}") from None


class BytesNode(TextNode):
    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if isinstance(value, self.types) and len(value) > walk.bytes_left:  # type: ignore[arg-type]
            walk.count_bytes(len(value))  # type: ignore[arg-type]
        return super().dump(value, walk, depth)

    def convert(self, value: Any) -> Any:
        other = type(value) in (bytes, bytearray)
        return self.types[0](value) if other else value


class DecimalNode(TextNode):
    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if isinstance(value, Decimal):
            if not value.is_finite():
                if not walk.extended:
                    raise Mismatch(f"must be a finite number, got {value}")
                walk.new_forms += 1
                return STR.dump(Decimal.__str__(value), walk, depth)
            if walk.canonical:
                # Decimal.normalize() would round to the precision of the thread's context.
                mantissa, _, exponent = f"{value:e}".partition("e")
                digits = mantissa.rstrip("0").rstrip(".") if "." in mantissa else mantissa
                return f"{digits}e{exponent}" if value else "0"
        return super().dump(value, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if walk.tags and type(data) is str and _DECIMAL_NOT_FINITE.fullmatch(data):
            return Decimal(data)
        if type(data) not in (int, float):
            return super().load(data, walk, depth)
        value = Decimal(repr(data))
        if type(data) is float and len(value.as_tuple().digits) > 15:
            raise Mismatch("has more digits than a JSON number keeps; write it as a string")
        return value

    def convert(self, value: Any) -> Any:
        if isinstance(value, int) and type(value) is not bool and abs(value) < _INT_BOUND:
            return Decimal(value)
        # 0.1 is refused: the float is not the number that its digits show.
        if isinstance(value, float) and Decimal(float.__repr__(value)) == Decimal.from_float(value):
            return Decimal.from_float(value)
        return value


class DatetimeNode(TextNode):
    """Also takes naive datetimes, which format 1 refuses."""

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if walk.extended and isinstance(value, datetime) and value.tzinfo is None:
            text = value.isoformat()
            if type(value) is datetime or _read_naive(text) == value:
                walk.new_forms += 1
                return STR.dump(text, walk, depth)
            raise self.wrong_value(value)
        if type(value) is datetime:
            return STR.dump(_write_datetime(value), walk, depth)
        return super().dump(value, walk, depth)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if walk.extended and type(data) is str and (value := _read_naive(data)):
            walk.new_forms += 1
            return value
        return TextNode.load(self, data, walk, depth)


def _read_naive(text: str) -> datetime | None:
    try:
        value = datetime.fromisoformat(text.upper())
    except ValueError:
        return None
    has_time = len(text) > len("2030-01-31")
    return value if value.tzinfo is None and has_time else None


def _read_decimal(text: str) -> Decimal:
    value = Decimal(text)
    if not value.is_finite():
        raise ValueError
    return value


def _read_zone(name: str) -> ZoneInfo:
    try:
        if _ZONE_NAME.fullmatch(name):
            return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        pass
    raise Mismatch("names a time zone that this host does not know")


def _write_zone(zone: ZoneInfo) -> str:
    if not zone.key:
        raise Mismatch("is a ZoneInfo without a name")
    return zone.key


def _write_datetime(value: datetime) -> str:
    if value.utcoffset() is None:
        raise Mismatch(
            f"must have a time zone, got the naive datetime {value}; "
            "use datetime.now(UTC) or pass tzinfo="
        )
    text = datetime.isoformat(value)
    if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        return f"{text}[{value.tzinfo.key}]"
    return text


def _read_datetime(text: str) -> datetime:
    stamp, bracket, name = text.partition("[")
    value = datetime.fromisoformat(stamp.upper())
    if value.tzinfo is None:
        raise Mismatch("must be a datetime with a UTC offset, such as '2030-01-31T09:00:00+07:00'")
    if not bracket:
        return value
    if not name.endswith("]"):
        raise ValueError
    zone = _read_zone(name[:-1].removeprefix("!"))
    # The offset tells the two readings of a repeated or skipped wall time apart.
    for fold in (0, 1):
        local = value.replace(tzinfo=zone, fold=fold)
        if local.utcoffset() == value.utcoffset():
            return local
    return value.astimezone(zone)


def _write_time(value: time) -> str:
    if value.tzinfo is not None and value.utcoffset() is None:
        raise Mismatch("is a time whose zone has no fixed offset; pass a datetime")
    return time.isoformat(value)


class ChoiceNode(Node):
    """A Literal, or an enum whose members are stored by name."""

    def __init__(self, name: str, options: Sequence[tuple[Any, Any]]) -> None:
        # Classes are part of the keys because True == 1.
        self.values = {(type(data), data): value for value, data in options}
        self.forms = {(type(value), value): data for value, data in options}
        if len(self.values) != len(self.forms):
            raise UnsupportedType(
                f"has {with_article(name)} with two choices that are the same in JSON"
            )
        self.name = name
        self.expected = join_with_or(repr(value) for value, _ in options)
        self.stored = join_with_or(repr(data) for _, data in options)
        self.types = tuple({type(value) for value, _ in options})
        self._kinds = frozenset(type(data) for _, data in options)
        self.plain = all(value is data for value, data in options)
        self.native = self.plain and self._kinds == {str}

    def accepts(self, value: Any) -> bool:
        return type(value) in self.types and (type(value), value) in self.forms

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if not self.accepts(value):
            return self.dump_other(value, walk, depth)
        return self.forms[type(value), value]

    def convert(self, value: Any) -> Any:
        """A member of a `StrEnum` or an `IntEnum` equals its value."""
        if isinstance(value, str | int) and type(value) is not bool:
            options = (
                it for cls, it in self.forms if issubclass(cls, str | int) and cls is not bool
            )
            return next((option for option in options if option == value), value)
        return value

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if type(data) not in self._kinds or (type(data), data) not in self.values:
            if walk.tags and self.is_own_tag(tag_of(data)):
                return self.load_other(data, walk, depth)
            raise Mismatch(f"must be {self.stored}")
        return self.values[type(data), data]


class EnumNode(Node):
    """An enum stored by value, which also covers combinations of flags."""

    def __init__(self, cls: type[enum.Enum], kinds: frozenset[type]) -> None:
        self.cls, self.types, self._kinds = cls, (cls,), kinds
        self.name, self.expected = cls.__name__, with_article(cls.__name__)
        self.native = len(kinds) == 1

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if not isinstance(value, self.cls):
            return self.dump_other(value, walk, depth)
        return value._value_

    def convert(self, value: Any) -> Any:
        """A field with Django's choices holds the value, which equals the member."""
        if type(value) in self._kinds:
            return next((it for it in self.cls.__members__.values() if it == value), value)
        return value

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if walk.tags and self.is_own_tag(tag_of(data)):
            return self.load_other(data, walk, depth)
        try:
            if type(data) in self._kinds:
                return self.cls(data)
        except ValueError:
            pass
        values = join_with_or(repr(member._value_) for member in self.cls.__members__.values())
        raise Mismatch(f"must be {self.expected}: {values}")


def enum_node(cls: type[enum.Enum]) -> Node:
    members = cls.__members__.values()
    if not members:
        raise UnsupportedType(f"has the type {cls.__name__}, an enum with no members")
    kinds = frozenset(type(member._value_) for member in members)
    if kinds <= {int, str}:
        return EnumNode(cls, kinds)
    return ChoiceNode(cls.__name__, [(member, member.name) for member in members])


_DATETIME_EXAMPLE = "2030-01-31T09:00:00+07:00"
AWARE_DATETIME = TextNode(datetime, _DATETIME_EXAMPLE, _write_datetime, _read_datetime)

SCALARS: dict[Any, Node] = {
    NoneType: NONE,
    bool: BOOL,
    int: INT,
    str: STR,
    float: FLOAT,
    bytes: BytesNode(bytes, "YmFzZTY0"),
    bytearray: BytesNode(bytearray, "YmFzZTY0"),
    date: TextNode(date, "2030-01-31", date.isoformat),
    datetime: DatetimeNode(datetime, _DATETIME_EXAMPLE, _write_datetime, _read_datetime),
    time: TextNode(time, "09:00:00", _write_time, time.fromisoformat),
    timedelta: TextNode(timedelta, "PT90S"),
    Decimal: DecimalNode(Decimal, "19.99", str, _read_decimal),
    UUID: TextNode(UUID, "00000000-0000-4000-8000-000000000000", str),
    ZoneInfo: TextNode(ZoneInfo, "Asia/Bangkok", _write_zone, _read_zone),
}
SCALARS[bytes].expected = "bytes"
SCALARS[Decimal].native = True
for _path in (
    pathlib.Path,
    type(pathlib.Path()),
    pathlib.PurePath,
    pathlib.PurePosixPath,
    pathlib.PureWindowsPath,
):
    SCALARS[_path] = TextNode(_path, "reports/a.pdf", str, _path)

# Format 1 has these only in pydantic's models.
ADDRESSES: dict[Any, Node] = {
    cls: TextNode(cls, example, str, cls)
    for cls, example in (
        (ipaddress.IPv4Address, "192.0.2.1"),
        (ipaddress.IPv4Network, "192.0.2.0/24"),
        (ipaddress.IPv4Interface, "192.0.2.1/24"),
        (ipaddress.IPv6Address, "2001:db8::1"),
        (ipaddress.IPv6Network, "2001:db8::/32"),
        (ipaddress.IPv6Interface, "2001:db8::1/32"),
    )
}

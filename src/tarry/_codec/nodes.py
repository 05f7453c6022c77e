"""What an annotation compiles to: a node that checks, dumps and loads values of that type."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Any
from uuid import UUID

from tarry._codec.stand_ins import plain_value
from tarry._errors import InvalidArgument, TarryError, TooLarge

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 100

JSON_KINDS: dict[type, str] = {
    NoneType: "null",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
TAG = "$type"
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself"


class UnsupportedType(Exception):
    """An annotation cannot be compiled. The text is the end of a sentence: "has the type ..."."""


class Unresolved(UnsupportedType):
    """An annotation uses a name that does not exist when the program runs."""


class ValueProblem(Exception):
    """Something is wrong with one value. Each container adds its step to the path."""

    def __init__(self, message: str, *path: str) -> None:
        self.message = message
        self.path = list(path)

    def at(self, step: str) -> None:
        self.path.insert(0, step)

    def error(self, subject: str) -> TarryError:
        where = "".join(self.path)
        return InvalidArgument(f"{subject}{where and ' at '}{where} {self.message}")


class Mismatch(ValueProblem):
    """The value does not fit this node, though it may fit another member of a union."""

    tried_untyped = False  # it cannot be stored without its annotation either


class LimitExceeded(ValueProblem):
    """The value is past a limit."""

    def error(self, subject: str) -> TarryError:
        return TooLarge(f"{subject} {self.message}")


def too_big(limit: int) -> LimitExceeded:
    size = f"{limit // MAX_BYTES} MiB" if limit and not limit % MAX_BYTES else f"{limit:,} bytes"
    return LimitExceeded(f"goes over the limit of {size}; store the data elsewhere and pass its id")


class Walk:
    """The state of one pass over a value.

    A first pass follows the rules of format 1, so a value that fits them keeps its bytes and its
    keys. Only a value that it refuses gets a second pass, which is `extended`.
    """

    # Most walks change few of these, and a walk is made for every call.
    extended = False  # accept what format 1 refuses
    tags = False  # an object with the keys "$type" and "value" is a tag, wherever it is
    new_forms = 0  # how many parts of the JSON need format 2
    union_budget = 4 * MAX_BYTES  # the work that unions may spend on members that do not fit
    subject = ""
    loaded: dict[Any, Any] | None = None

    def __init__(self, limit: int = 2**62, *, canonical: bool = False, lenient: bool = False):
        self.limit = limit
        # The walk subtracts a low estimate of each part. So a huge value fails before it is copied.
        self.bytes_left = limit
        self.canonical = canonical
        self.lenient = lenient  # ignore stored fields that a class no longer has
        self.pending: list[Any] = []  # the references that are not loaded yet
        self.file_ids: list[str] = []  # of the `File` values in the value

    def extend(self, *, tags: bool = True) -> "Walk":
        self.extended, self.tags = True, tags
        return self

    def trial(self, *, canonical: bool = False) -> "Walk":
        """A separate walk with the same rules, to check that a value would come back."""
        walk = Walk(canonical=canonical)
        walk.extended, walk.tags = self.extended, self.tags
        return walk

    def tagged(self, tag: str, data: Any) -> dict[str, Any]:
        """Wrap `data` in a tag that only format 2 reads."""
        self.new_forms += 1
        self.count_bytes(len(tag))
        return {TAG: tag, "value": data}

    def undo(self, bytes_left: int, files: int, new_forms: int) -> None:
        """Undo a failed try. Recursive types can need very many, so their total is limited."""
        del self.file_ids[files:]
        self.union_budget -= bytes_left - self.bytes_left
        self.bytes_left, self.new_forms = bytes_left, new_forms
        if self.union_budget < 0:
            raise LimitExceeded("takes too many tries to match to the members of its union")

    def count_bytes(self, size: int) -> None:
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise too_big(self.limit)

    def enter(self, size: int, depth: int) -> int:
        """Count a container's size, and return the depth of its items."""
        if depth >= MAX_DEPTH:
            raise LimitExceeded(TOO_DEEP)
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise too_big(self.limit)
        return depth + 1


@dataclass(eq=False, slots=True)
class Placeholder:
    """Replaces a reference, or an object that holds one, until references are loaded."""

    node: "Node"
    content: Any


class Node:
    """`dump` gives JSON builtins and `load` takes them. Both raise a `ValueProblem`.

    The errors of `load` are stored and logged, so they never show a value.
    """

    name = ""  # its tag in a union
    expected = ""  # completes "must be ..."
    types: tuple[type, ...] = ()  # the classes whose instances it may accept
    verbatim: frozenset[type] = frozenset()  # classes that dump and load as themselves, unchecked
    plain = False  # every value is its own JSON form
    native = False  # msgspec decodes the annotation to the same values
    _kinds: frozenset[type] = frozenset()

    @property
    def kinds(self) -> frozenset[type]:
        """The classes of what `dump` gives."""
        return self._kinds

    def accepts(self, value: Any) -> bool:
        """A quick test. A union tries only the members that pass it."""
        return isinstance(value, self.types) or (type(value) is Placeholder and value.node is self)

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        raise NotImplementedError

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        raise NotImplementedError

    def convert(self, value: Any) -> Any:
        """Return an equal value of this node's type, or `value` itself if there is none."""
        return value

    def dump_other(self, value: Any, walk: Walk, depth: int) -> Any:
        """Dump a value of another class than this node's, if it converts without loss."""
        if walk.extended and (
            (other := plain_value(value)) is not value
            or (other := self.convert(value)) is not value
        ):
            return self.dump(other, walk, depth)
        raise self.wrong_value(value)

    def load_other(self, data: Any, walk: Walk, depth: int) -> Any:
        """Load a value that a writer without this annotation tagged with this node's type."""
        if walk.tags and self.is_own_tag(tag_of(data)):
            return self.load(data["value"], walk, depth)
        raise self.wrong_data(data)

    def is_own_tag(self, tag: str | None) -> bool:
        name = self.name.partition("[")[0]
        return tag is not None and (
            tag in (name, self.name) or tag.endswith((f":{name}", f".{name}"))
        )

    def wrong_value(self, value: Any) -> Mismatch:
        return Mismatch(f"must be {self.expected}, got {describe(value)}")

    def wrong_data(self, data: Any) -> Mismatch:
        if type(data) in self.kinds:
            return Mismatch(f"must be {self.expected}, got {JSON_KINDS[type(data)]} that is not")
        return Mismatch(f"must be {self.expected}, got {JSON_KINDS[type(data)]}")


def tag_of(data: Any) -> str | None:
    """The name in `{"$type": name, "value": ...}`, or None if `data` has another shape."""
    if type(data) is dict and len(data) == 2 and "value" in data:
        return tag if type(tag := data.get(TAG)) is str else None
    return None


def describe(value: Any) -> str:
    """Describe a value briefly. It avoids `repr`, which can be huge, slow or private."""
    if type(value) is not value.__class__:  # a proxy, which `isinstance` takes for its target
        return with_article(type(value).__name__)
    if isinstance(value, str | bytes):
        return repr(value[:40]) + "..." if len(value) > 40 else repr(value)
    if isinstance(value, int) and value.bit_length() > 128:
        return "a very large int"
    if value is None or isinstance(value, float | int | Enum):
        return repr(value)
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return f"the {type(value).__name__} {value!s:.60}"
    return with_article(type(value).__name__)


def with_article(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeioAEIO" else f"a {noun}"


def join_with_or(options: Iterable[str]) -> str:
    *rest, last = dict.fromkeys(options)
    if len(rest) > 10:
        rest, last = rest[:10], "another of its choices"
    return f"{', '.join(rest)} or {last}" if rest else last


def suggestion(name: object, names: Iterable[str]) -> str:
    by_lower = {known.lower(): known for known in names}
    close = difflib.get_close_matches(str(name)[:100].lower(), by_lower, n=1)
    return f"; did you mean {by_lower[close[0]]!r}?" if close else ""

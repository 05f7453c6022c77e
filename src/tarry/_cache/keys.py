"""From a function's arguments to the address of its value."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from inspect import Parameter
from pathlib import PurePath
from string import Formatter
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from tarry._cache.address import CacheAddress, digest, entry_prefix, family, key_name
from tarry._cache.dict_order import DictOrder, dict_order, restore_dict_order
from tarry._cache.io_backend import IOBackend
from tarry._cache.policy import suggestion
from tarry._cache.value_codec import CachedValueCodec
from tarry._codec import Codec, ValueCodec
from tarry._codec.annotations import scope_of, signature_of
from tarry._core.callables import default_name
from tarry._core.carried import UNSET
from tarry._errors import ConfigError, InvalidArgument

Values = Sequence[Any]  # one for each parameter: a tuple for *args, a dict for **kwargs

ABSENT: Any = object()  # an ignored argument that was left out

_PRINTABLE = (str, int, float, type(None), Decimal, UUID, date, time, timedelta, PurePath)
_DICT_START = re.compile(rb"\{|\[\[").search
_pack = msgspec.msgpack.Encoder().encode


class EncodedArguments(NamedTuple):
    values: list[Any]
    orders: dict[str, DictOrder]


class KeyTemplate(Formatter):
    """A key or tag with `{parameter}` or `{parameter.attribute}` in it, or a carried variable."""

    def __init__(self, text: str, what: str, parameters: Collection[str]) -> None:
        self._text, self._what = text, f"{what} {text!r}"
        try:
            fields = [field for _, field, _, _ in self.parse(text) if field is not None]
        except ValueError as error:
            raise InvalidArgument(f"{self._what} is not a valid template: {error}") from None
        self.names = {re.split(r"[.\[]", field)[0] for field in fields}
        for name in sorted(self.names.difference(parameters)):
            advice = suggestion(name, parameters) or f"; there are ({', '.join(parameters)})"
            raise InvalidArgument(f"{self._what} names no parameter with {{{name}}}{advice}")
        self._bare = self.names.issuperset(fields)

    def render(self, arguments: dict[str, Any]) -> str:
        try:
            if self._bare and all(type(arguments[name]) in (str, int) for name in self.names):
                return self._text.format_map(arguments)  # the same, and several times as fast
            return self.vformat(self._text, (), arguments)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidArgument(f"{self._what} cannot be filled in: {error}") from None

    def format_field(self, value: Any, format_spec: str) -> str:
        value = value.value if isinstance(value, Enum) else value
        if value is ABSENT:
            raise ValueError("an argument that it needs is missing, or a variable is not set")
        if not isinstance(value, _PRINTABLE):
            raise ValueError(
                f"it needs text, a number, a date or an id, got {type(value).__name__}"
            )
        return format(value, format_spec)


class KeyBuilder:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        codec: Codec,
        key: str | None,
        tags: Sequence[str],
        ignored: Collection[str],
        carried: Mapping[str, Callable[[], Any]],
    ) -> None:
        label, signature = f"{function.__name__}()", signature_of(function)
        self.parameters = list(signature.parameters.values())
        self._names = names = list(signature.parameters)
        inner = signature_of(inspect.unwrap(function)).parameters if ignored else {}
        for unknown in (it for it in ignored if it not in names and it not in inner):
            raise InvalidArgument(
                f"{label} has no parameter {unknown!r} to ignore{suggestion(str(unknown), names)}"
            )
        known = list(dict.fromkeys([*names, *carried]))
        self._key = None if key is None else KeyTemplate(key, f"{label}: the key", known)
        self._tags = [KeyTemplate(tag, f"{label}: the tag", known) for tag in tags]
        scope = scope_of(function)
        self._types = codec
        self.result = CachedValueCodec(codec, signature.return_annotation, scope)
        self._keyed = [
            (
                place,
                it,
                ValueCodec(codec, it.annotation, scope, default=it.default),
                f"{label}: {it.name!r}",
            )
            for place, it in enumerate(self.parameters)
            if it.name not in ignored
        ]
        self.keyed = [it for _, it, _, _ in self._keyed]
        for it in self.keyed:
            if self._key and it.name not in self._key.names:
                raise InvalidArgument(
                    f"{label}: calls that differ in {it.name!r} would share the key {key!r}. "
                    f"Put {{{it.name}}} in the key, or {it.name!r} in ignore="
                )
            if it.name == "self" and it.annotation is it.empty and not _is_in_class(function):
                raise InvalidArgument(
                    f"{label}: {it.name!r} cannot be part of a key. If every instance gives the "
                    f'same answers, add ignore=["{it.name}"]; otherwise annotate it'
                )
        self.keyed_places = [at for at, _, _, _ in self._keyed]
        used = {name for it in (self._key, *self._tags) if it for name in it.names}
        self._carried = {name: carried[name] for name in used.difference(names)}
        self.uses_ignored = not used.isdisjoint(ignored)
        self._name = name
        self.prefix = entry_prefix(name)
        if key is not None:
            self.prefix = entry_prefix(family(key))

    def address(self, values: Values, variant: bytes, *, exact: bool = True) -> CacheAddress:
        """Unless `exact`, the address has no tags and no order. It is only for invalidating."""
        parts = self._parts(values)
        arguments = dict(zip(self._names, values, strict=True)) if self._key or self._tags else {}
        for name, get in self._carried.items():
            arguments[name] = ABSENT if (value := get()) is UNSET else value
        tags = [tag.render(arguments) for tag in self._tags] if exact and self._tags else ()
        orders = exact and self._orders(values, parts)
        order = b"\0" + ascii(orders).encode() if orders else b""
        if self._key is None:
            # Each order is a variant of one key. So any release can invalidate all of them.
            name = digest(b"call", _pack((self._name, parts)))
            return CacheAddress(self.prefix, name, variant + order, tags)
        key = self._key.render(arguments)
        call_hash = digest(b"call", _pack(list(parts.values())) + order)
        return CacheAddress(entry_prefix(family(key)), key_name(key), variant, tags, call_hash)

    def _orders(self, values: Values, parts: dict[str, Any]) -> dict[str, DictOrder]:
        """By parameter. Only the arguments that hold a dict with two or more keys are there."""
        orders = {}
        for at, it, _, _ in self._keyed:
            key = parts[it.name]
            # A quick test first. In a key, a dict is an object or a list of pairs.
            if (type(key) is list or (type(key) is bytes and _DICT_START(key))) and (
                order := dict_order(values[at], self._types.registry)
            ):
                orders[it.name] = order
        return orders

    def _parts(self, values: Values) -> dict[str, Any]:
        return {it.name: _key(it, values[at], codec, what) for at, it, codec, what in self._keyed}

    def encode_arguments(self, values: Values) -> EncodedArguments:
        """The arguments, encoded. Ignored ones get their defaults."""
        encoded: list[Any] = [ABSENT] * len(values)
        for at, it, codec, what in self._keyed:
            if it.kind is Parameter.VAR_POSITIONAL:
                encoded[at] = [codec.encode(item, what) for item in values[at]]
            elif it.kind is Parameter.VAR_KEYWORD:
                encoded[at] = {name: codec.encode(item, what) for name, item in values[at].items()}
            elif it.name == "cls" and isinstance(values[at], type):
                encoded[at] = values[at]
            elif values[at] is not it.default:
                encoded[at] = codec.encode(values[at], what)
        return EncodedArguments(encoded, self._orders(values, self._parts(values)))

    async def decode_arguments(self, encoded: EncodedArguments, io: IOBackend) -> Values:
        values = [it.default for it in self.parameters]
        for at, _, codec, what in self._keyed:
            data = encoded.values[at]
            if isinstance(data, list):
                values[at] = [await io.decode(codec, item, what) for item in data]
            elif isinstance(data, dict):
                values[at] = {n: await io.decode(codec, item, what) for n, item in data.items()}
            elif isinstance(data, type):
                values[at] = data
            elif data is not ABSENT:
                values[at] = await io.decode(codec, data, what)
        for name, order in encoded.orders.items():
            restore_dict_order(values[self._names.index(name)], order, self._types.registry)
        return values

    def possible_addresses(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[CacheAddress]:
        """The addresses that these arguments can mean, given that ignored ones may be left out."""
        found, errors = {}, []
        for parameters in (self.keyed, self.parameters):
            try:
                values = self._complete(inspect.Signature(parameters).bind_partial(*args, **kwargs))
                address = self.address(values, b"", exact=False)
                found[address.name] = address
            except TypeError as error:
                errors.append(error)
        if not found:
            error = next((it for it in errors if isinstance(it, InvalidArgument)), None)  # type: ignore[misc]
            raise error or InvalidArgument(f"{self._name}: {errors[0]}")
        return list(found.values())

    def _complete(self, bound: inspect.BoundArguments) -> Values:
        bound.apply_defaults()
        for it in self.keyed:
            if it.name not in bound.arguments:
                raise TypeError(f"{it.name!r} is missing")
            if is_fastapi_marker(marker := bound.arguments[it.name]):
                if not hasattr(marker, "is_required") or marker.is_required():
                    raise TypeError(f"{it.name!r} is missing")
                bound.arguments[it.name] = marker.get_default(call_default_factory=True)
        return [bound.arguments.get(name, ABSENT) for name in self._names]


def is_fastapi_marker(default: object) -> bool:
    """Whether a default is one that FastAPI replaces, such as `Depends(...)` or `Query(1)`."""
    return type(default).__module__ == "fastapi.params"


def _is_in_class(function: Callable[..., Any]) -> bool:
    owner = function.__qualname__.rpartition(".")[0]
    return bool(owner) and not owner.endswith("<locals>")


def _key(parameter: Parameter, value: Any, codec: ValueCodec, what: str) -> Any:
    kind = parameter.kind
    if kind is Parameter.VAR_POSITIONAL:
        return [codec.key(item, what) for item in value]
    if kind is Parameter.VAR_KEYWORD:
        return [(name, codec.key(value[name], what)) for name in sorted(value)]
    if isinstance(value, type) and parameter.name == "cls":
        return default_name(value)
    try:
        return codec.argument_key(value, what)
    except (InvalidArgument, ConfigError) as error:
        advice = f'If the result does not depend on it, add ignore=["{parameter.name}"]'
        problem = type(error)(f"{error}. {advice}")
    raise problem

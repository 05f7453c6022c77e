"""Nodes for classes with named fields, all stored as objects."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NotRequired, Required, get_origin

import msgspec

from tarry._codec.nodes import (
    Mismatch,
    Node,
    Placeholder,
    UnsupportedType,
    Walk,
    describe,
    suggestion,
    tag_of,
    with_article,
)
from tarry._codec.scalars import STR
from tarry._codec.stand_ins import plain_value
from tarry._codec.unions import with_default

# Compiles the annotation of the field with this name.
CompileField = Callable[[str, Any], Node]


class RecordField(NamedTuple):
    name: str
    node: Node
    required: bool


class RecordNode(Node):
    """Made first and given its fields later, so that a class can mention itself."""

    _kinds = frozenset({dict})
    # Building one runs the user's code, which might change or refuse what it is given.
    runs_user_code = False
    untyped: Node  # for parts that have no annotation; set before `define`

    def __init__(self, cls: Any) -> None:
        self.cls, self.types = cls, (cls,)
        self.name, self.expected = cls.__name__, with_article(cls.__name__)
        self.fields: dict[str, RecordField] = {}  # by stored name

    def define(self, annotations: dict[str, Any], compile_field: CompileField) -> None:
        raise NotImplementedError

    def parts(self, value: Any, walk: Walk) -> dict[str, Any]:
        """The value's fields, by attribute name."""
        if type(value) is not self.cls:
            raise self.wrong_value(value)
        return {
            field.name: part
            for field in self.fields.values()
            if (part := getattr(value, field.name, msgspec.UNSET)) is not msgspec.UNSET
        }

    def build(self, parts: dict[str, Any]) -> Any:
        return self.cls(**parts)

    def wrong_value(self, value: Any) -> Mismatch:
        if self.cls in type(value).__mro__[1:]:
            return Mismatch(
                f"must be {self.expected}, got its subclass {type(value).__name__}, which would "
                f"come back as {self.expected}; annotate the subclass, or a union of them"
            )
        return super().wrong_value(value)

    def unknown(self, name: Any) -> Mismatch:
        return Mismatch(
            f"has a field {describe(name)} that {self.name} lacks{suggestion(name, self.fields)}"
        )

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if type(value) is Placeholder and value.node is self:
            return self.dump_parts(value.content, walk, depth)
        if walk.extended and type(value) is not self.cls:
            value = plain_value(value)
        parts = self.parts(value, walk)
        data = self.dump_parts(parts, walk, depth)
        if walk.tags and tag_of(data) is not None:  # its fields look like a tag
            data = walk.tagged(self.name, data)
        if self.runs_user_code and not walk.canonical:
            self.verify(value, parts, data, walk, depth)
        return data

    def verify(self, value: Any, parts: dict[str, Any], data: Any, walk: Walk, depth: int) -> None:
        test_walk = walk.trial()
        back = self.load(data, test_walk, depth)
        if test_walk.pending:
            return
        after = self.parts(back, test_walk)
        for field in self.fields.values():
            if field.name in parts and not _same(field, parts, after, walk, depth):
                raise Mismatch(
                    f"would not come back equal: {self.name} changes it each time one is made",
                    f".{field.name}",
                )

    def dump_parts(self, parts: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        depth = walk.enter(len(parts), depth)
        data = {}
        for stored, (name, node, required) in self.fields.items():
            if name in parts:
                try:
                    data[stored] = node.dump(parts[name], walk, depth)
                except Mismatch as problem:
                    problem.at(f".{name}")
                    raise
            elif required:
                raise Mismatch(f"lacks the field {name!r}")
        return data

    def dump_extra(self, parts: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        """Dump the parts that the class does not declare."""
        depth, data = walk.enter(len(parts), depth), {}
        for name, part in parts.items():
            if name not in self.fields:
                try:
                    data[STR.dump(name, walk, depth)] = self.untyped.dump(part, walk, depth)
                except Mismatch as problem:
                    problem.at(f"[{describe(name)}]")
                    raise
        return data

    def load_extra(self, data: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        depth = walk.enter(len(data), depth)
        return {
            name: self.untyped.load(part, walk, depth)
            for name, part in data.items()
            if name not in self.fields
        }

    def load_parts(self, data: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        depth = walk.enter(len(data), depth)
        if not walk.lenient and not data.keys() <= self.fields.keys():
            raise self.unknown(next(name for name in data if name not in self.fields))
        parts = {}
        for stored, (name, node, required) in self.fields.items():
            if stored in data:
                try:
                    parts[name] = node.load(data[stored], walk, depth)
                except Mismatch as problem:
                    problem.at(f".{name}")
                    raise
            elif required:
                raise Mismatch(f"lacks the field {stored!r}")
        return parts

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if walk.tags and (tag := tag_of(data)) is not None:
            if not self.is_own_tag(tag):
                raise Mismatch(f"must be {self.expected}, got a value of the type {tag[:200]!r}")
            data = data["value"]
        return self.load_fields(data, walk, depth)

    def load_fields(self, data: Any, walk: Walk, depth: int) -> Any:
        if type(data) is not dict:
            raise self.wrong_data(data)
        pending = len(walk.pending)
        parts = self.load_parts(data, walk, depth)
        if len(walk.pending) > pending:
            return Placeholder(self, parts)
        try:
            return self.build(parts)
        except Mismatch:
            raise
        except Exception as error:
            raise Mismatch(f"was refused by {self.name}, with {type(error).__name__}") from None

    def _decodes_natively(self) -> bool:
        # msgspec resolves a local class's annotations without its enclosing function's names.
        local = "<locals>" in self.cls.__qualname__
        return (
            not local
            and not self.runs_user_code
            and all(f.node.native for f in self.fields.values())
        )


def _same(
    field: RecordField, before: dict[str, Any], after: dict[str, Any], walk: Walk, depth: int
) -> bool:
    """Compared as JSON, because a field's class need not define equality."""
    if field.name not in after:
        return False
    one, other = (
        field.node.dump(parts[field.name], walk.trial(canonical=True), depth)
        for parts in (before, after)
    )
    return bool(one == other)


class DataclassNode(RecordNode):
    def define(self, annotations: dict[str, Any], compile_field: CompileField) -> None:
        self.declared = dataclasses.fields(self.cls)
        for field in self.declared:
            required = field.init and field.default is field.default_factory is dataclasses.MISSING
            node = with_default(compile_field(field.name, annotations[field.name]), field.default)
            self.fields[field.name] = RecordField(field.name, node, required)
        for name, annotation in annotations.items():
            if isinstance(annotation, dataclasses.InitVar) and not hasattr(self.cls, name):
                raise UnsupportedType(
                    f"has the type {self.name}, whose InitVar {name!r} is not kept; "
                    f"give it a default or register app.codec({self.name}, dump=..., load=...)"
                )
        self.passed = {field.name for field in self.declared if field.init}
        self.callable = self.passed <= inspect.signature(self.cls).parameters.keys()
        generated = getattr(self.cls.__init__, "__code__", None)
        self.runs_user_code = (
            hasattr(self.cls, "__post_init__")
            or generated is None
            or not generated.co_filename.startswith("<")
        )
        # pydantic's dataclasses hide their fields behind (*args, **kwargs).
        self.callable |= hasattr(self.cls, "__pydantic_validator__")
        self.native = self._decodes_natively() and len(self.passed) == len(self.declared)

    def build(self, parts: dict[str, Any]) -> Any:
        if self.callable and len(self.passed) == len(self.declared):
            return self.cls(**parts)
        if self.callable:
            value = self.cls(**{name: part for name, part in parts.items() if name in self.passed})
            rest = {name: part for name, part in parts.items() if name not in self.passed}
        else:
            value = self.cls.__new__(self.cls)
            rest = {
                field.name: field.default_factory()
                for field in self.declared
                if field.default_factory is not dataclasses.MISSING
            } | parts
        for name, part in rest.items():
            object.__setattr__(value, name, part)
        return value


class StructNode(RecordNode):
    def define(self, annotations: dict[str, Any], compile_field: CompileField) -> None:
        names, config = self.cls.__struct_fields__, self.cls.__struct_config__
        defaults = self.cls.__struct_defaults__
        defaults = (msgspec.NODEFAULT,) * (len(names) - len(defaults)) + defaults
        stored_names = self.cls.__struct_encode_fields__
        for name, stored, default in zip(names, stored_names, defaults, strict=True):
            node = with_default(compile_field(name, annotations[name]), default)
            self.fields[stored] = RecordField(name, node, default is msgspec.NODEFAULT)
        self.tag_field, self.tag = config.tag_field, config.tag
        self.runs_user_code = hasattr(self.cls, "__post_init__")
        self.native = self._decodes_natively() and not config.array_like

    def dump_parts(self, parts: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        data = super().dump_parts(parts, walk, depth)
        return {self.tag_field: self.tag} | data if self.tag_field else data

    def load_parts(self, data: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        if self.tag_field in data:
            data = dict(data)
            if data.pop(self.tag_field) != self.tag:
                raise Mismatch(f"must have {self.tag!r} as its {self.tag_field!r}")
        return super().load_parts(data, walk, depth)


class NamedTupleNode(RecordNode):
    """A named tuple. Storing its names lets fields be added and reordered."""

    def define(self, annotations: dict[str, Any], compile_field: CompileField) -> None:
        for name in self.cls._fields:
            node = compile_field(name, annotations.get(name, Any))
            node = with_default(node, self.cls._field_defaults.get(name, ...))
            self.fields[name] = RecordField(name, node, name not in self.cls._field_defaults)

    def load_fields(self, data: Any, walk: Walk, depth: int) -> Any:
        if type(data) is list and len(data) <= len(self.fields):
            data = dict(zip(self.fields, data, strict=False))
        return super().load_fields(data, walk, depth)


class TypedDictNode(RecordNode):
    """A TypedDict. Keys that it does not declare are stored like values with no annotation."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.types = (dict,)

    def define(self, annotations: dict[str, Any], compile_field: CompileField) -> None:
        for name, annotation in annotations.items():
            # __required_keys__ misses these markers in string annotations.
            marker: Any = get_origin(annotation)
            required = marker is Required or (
                marker is not NotRequired and name in self.cls.__required_keys__
            )
            self.fields[name] = RecordField(name, compile_field(name, annotation), required)

    def parts(self, value: Any, walk: Walk) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self.wrong_value(value)
        self._check_unknown(value, walk)
        return value

    def _check_unknown(self, value: dict[Any, Any], walk: Walk) -> None:
        for name in value:
            if name not in self.fields:
                # An unknown key beside a missing one is probably a misspelling.
                if walk.extended and all(
                    it.name in value for it in self.fields.values() if it.required
                ):
                    return
                raise self.unknown(name)

    def dump_parts(self, parts: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        data = super().dump_parts(parts, walk, depth)
        if len(data) < len(parts):
            walk.new_forms += 1
            data |= self.dump_extra(parts, walk, depth)
        return data

    def load_parts(self, data: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        if not walk.extended or data.keys() <= self.fields.keys():
            return super().load_parts(data, walk, depth)
        self._check_unknown(data, walk)
        walk.new_forms += 1
        declared = {name: part for name, part in data.items() if name in self.fields}
        return super().load_parts(declared, walk, depth) | self.load_extra(data, walk, depth)


class AttrsNode(RecordNode):
    """A class made by attrs. It needs no import of attrs, which the application may not have."""

    runs_user_code = True

    def define(self, annotations: dict[str, Any], compile_field: CompileField) -> None:
        self.declared = self.cls.__attrs_attrs__
        nothing = sys.modules["attr"].NOTHING
        for field in self.declared:
            node = compile_field(field.name, annotations.get(field.name) or field.type or Any)
            required = field.init and field.default is nothing
            self.fields[field.name] = RecordField(
                field.name, with_default(node, field.default), required
            )
        self.aliases = {field.name: field.alias for field in self.declared if field.init}
        self.converted = {field.name for field in self.declared if field.converter}
        self.own_init = hasattr(self.cls, "__attrs_init__")

    def build(self, parts: dict[str, Any]) -> Any:
        arguments = {self.aliases[name]: it for name, it in parts.items() if name in self.aliases}
        try:
            value = self.cls.__new__(self.cls)
            (value.__attrs_init__ if self.own_init else value.__init__)(**arguments)
        except Exception:
            # A converter need not accept its own result.
            if not self.converted or parts.keys() != self.fields.keys():
                raise
            self._set(value, parts, parts.keys())
            sys.modules["attr"].validate(value)
        else:
            self._set(value, parts, self.converted | (parts.keys() - self.aliases.keys()))
        return value

    def _set(self, value: Any, parts: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if name in parts:
                object.__setattr__(value, name, parts[name])


def is_attrs(cls: type) -> bool:
    return hasattr(cls, "__attrs_attrs__")


def record_for(cls: type) -> RecordNode | None:
    if dataclasses.is_dataclass(cls):
        return DataclassNode(cls)
    if issubclass(cls, msgspec.Struct):
        return StructNode(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return NamedTupleNode(cls)
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return TypedDictNode(cls)
    return None

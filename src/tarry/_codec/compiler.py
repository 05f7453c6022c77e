"""Compiling an annotation into the node that encodes and decodes its values."""

import enum
import sys
import typing
from collections import abc
from datetime import date, datetime
from decimal import Decimal
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, get_args, get_origin
from uuid import UUID

import msgspec

from tarry._codec import models
from tarry._codec.annotations import AnnotationScope, field_annotations, signature_of, substitute
from tarry._codec.containers import CollectionNode, DictNode, TupleNode
from tarry._codec.custom import CustomNode, FileNode, ReferenceNode, Registration
from tarry._codec.nodes import Node, Unresolved, UnsupportedType, Walk
from tarry._codec.records import AttrsNode, RecordNode, is_attrs, record_for
from tarry._codec.registry import Registrations
from tarry._codec.scalars import (
    ADDRESSES,
    AWARE_DATETIME,
    NONE,
    SCALARS,
    STR,
    ChoiceNode,
    enum_node,
)
from tarry._codec.unions import AliasNode, ConstrainedNode, UnionNode
from tarry._codec.untyped import Extension, UntypedNode

_QUALIFIERS = ("Final", "NotRequired", "ReadOnly", "Required")
_ITEMS: dict[Any, tuple[type, ...]] = {
    list: (list,),
    set: (set,),
    frozenset: (frozenset,),
    abc.MutableSequence: (list,),
    abc.MutableSet: (set,),
    abc.Set: (frozenset,),
    # A tuple doesn't equal a list, so these have to remember which they were given.
    abc.Sequence: (list, tuple),
    abc.Collection: (list, tuple, set),
    abc.Iterable: (list, tuple, set),
}


def _any_id() -> Node:
    """The node for a reference's id when its `load` has no annotation."""
    alias = AliasNode("an id")
    parts = [SCALARS[cls] for cls in (int, str, UUID, bytes, date, datetime, Decimal)]
    alias.target = UnionNode({node.name: node for node in [*parts, CollectionNode(tuple, alias)]})
    return alias.target


class Compiler:
    """Use a compiler once and in one thread. Then no other code sees an unfinished node."""

    def __init__(
        self, registry: Registrations, untyped: Node, extension: Extension | None = None
    ) -> None:
        self.registry, self.untyped, self.extension = registry, untyped, extension
        self.seen: dict[Any, Node] = {}
        self.needs_format_2 = False  # the first release refuses one of the annotations

    def resolve(self, annotation: Any, scope: AnnotationScope) -> Any:
        """An annotation that cannot be resolved counts as absent."""
        try:
            return scope.resolve(annotation)
        except Unresolved:
            self.needs_format_2 = True
            return Any

    def compile(self, annotation: Any, scope: AnnotationScope) -> Node:
        origin: Any = get_origin(annotation) or annotation
        arguments = get_args(annotation)
        if annotation is Any or annotation is object:
            return self.untyped
        if annotation in (None, typing.NoReturn, typing.Never):
            return NONE
        if annotation is typing.LiteralString:
            return STR
        if origin is Annotated:
            node = self.compile(arguments[0], scope)
            rules = [rule for rule in arguments[1:] if isinstance(rule, msgspec.Meta)]
            return ConstrainedNode(node, rules) if rules else node
        if origin is typing.Union or origin is UnionType:
            return self._union(arguments, scope)
        if origin is Literal:
            return self._literal(arguments, scope)
        if isinstance(annotation, typing.NewType):
            return self.compile(annotation.__supertype__, scope)
        if isinstance(annotation, TypeVar):
            choices = annotation.__constraints__ or [annotation.__bound__ or Any]
            return self._union([self.resolve(choice, scope) for choice in choices], scope)
        if isinstance(annotation, str | ForwardRef):
            text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
            return self._alias((text, id(scope.globals)), text, self.resolve(text, scope), scope)
        if type(origin).__name__ == "TypeAliasType":
            return self._named_alias(origin, arguments, scope)
        if getattr(origin, "_name", None) in _QUALIFIERS:
            return self.compile(arguments[0] if arguments else Any, scope)
        if isinstance(origin, type) and (node_ := self._class(annotation, origin, scope)):
            return node_
        name = origin.__name__ if isinstance(origin, type) else repr(annotation)
        raise UnsupportedType(
            f"has the type {name}, which tarry cannot store as JSON; "
            f"register app.codec({name}, dump=..., load=...) or app.reference(...)"
        )

    def _class(self, annotation: Any, cls: type, scope: AnnotationScope) -> Node | None:
        if self.extension and (node := self.extension.node_for(cls)):
            return node
        for base in cls.__mro__:
            found = self.registry.get(base)
            if found and (found.is_reference or base is cls):
                return self.seen.get(cls) or self._registered(cls, found)
        return self._built_in(annotation, cls, scope)

    def _built_in(self, annotation: Any, cls: type, scope: AnnotationScope) -> Node | None:
        arguments = get_args(annotation)
        if cls in SCALARS:
            return SCALARS[cls]
        if issubclass(cls, enum.Enum):
            return enum_node(cls)
        if cls in _ITEMS:
            item = self.compile(arguments[0] if arguments else Any, scope)
            forms = [CollectionNode(stored_form, item) for stored_form in _ITEMS[cls]]
            if len(forms) > 1:
                return UnionNode(
                    {stored_form.name: stored_form for stored_form in forms}, usual=forms[0]
                )
            return forms[0]
        if cls is tuple:
            if not hasattr(annotation, "__args__") or arguments[1:] == (...,):
                return CollectionNode(
                    tuple, self.compile(arguments[0] if arguments else Any, scope)
                )
            return TupleNode([self.compile(argument, scope) for argument in arguments])
        if cls in (dict, abc.Mapping, abc.MutableMapping):
            key, item = (self.compile(argument, scope) for argument in arguments or (Any, Any))
            return (
                DictNode(STR, item, cls, key) if key is self.untyped else DictNode(key, item, cls)
            )
        if record := models.model_for(cls) if models.is_model(cls) else record_for(cls):
            return self._record(record, arguments, scope)
        if cls.__module__.startswith("pydantic") and cls.__name__ == "AwareDatetime":
            return self.compile(datetime, scope) if datetime in self.registry else AWARE_DATETIME
        if cls.__module__.startswith("pydantic") and cls.__name__ in models.CONSTRAINT_TYPES:
            return self.compile(models.CONSTRAINT_TYPES[cls.__name__], scope)
        if hasattr(cls, "__get_pydantic_core_schema__"):
            return models.adapt(annotation)
        if cls in ADDRESSES or is_attrs(cls):
            self.needs_format_2 = True
            return ADDRESSES.get(cls) or self._record(AttrsNode(cls), arguments, scope)
        return None

    def _record(
        self, record: RecordNode, arguments: tuple[Any, ...], outer: AnnotationScope
    ) -> Node:
        key = (record.cls, repr(arguments), *(id(it) for it in arguments if isinstance(it, type)))
        if key in self.seen:
            return self.seen[key]
        self.seen[key] = record
        scope = outer.inside(record.cls)

        is_model = isinstance(record, models.ModelNode)

        def compile_field(name: str, annotation: Any) -> Node:
            try:
                return (self._model_field if is_model else self.compile)(annotation, scope)
            except UnsupportedType as problem:
                raise UnsupportedType(f"has a field {record.name}.{name} that {problem}") from None

        record.untyped = self.untyped
        annotations = (
            {} if is_model else field_annotations(record.cls, arguments, scope, self.resolve)
        )
        record.define(annotations, compile_field)
        return record

    def _model_field(self, annotation: Any, scope: AnnotationScope) -> Node:
        """Leave to pydantic each annotation that format 1 does not know, as format 1 does."""
        seen, needed = dict(self.seen), self.needs_format_2
        self.needs_format_2 = False
        try:
            node = self.compile(annotation, scope)
            adapted = models.adapt(annotation) if self.needs_format_2 else None
        except UnsupportedType:
            if (adapted := models.adapt(annotation)) is None:
                raise
        if adapted is None:
            self.needs_format_2 |= needed
            return node
        self.seen, self.needs_format_2 = seen, needed  # without the nodes that are unfinished
        return adapted

    def _registered(self, cls: type, registration: Registration) -> Node:
        kind = FileNode if registration.is_file else CustomNode
        node = (ReferenceNode if registration.is_reference else kind)(cls, registration)
        self.seen[cls] = node
        try:
            first = next(iter(signature_of(registration.load).parameters.values()))
        except (ValueError, TypeError, StopIteration):  # builtins have no signature
            stored_form = Any
        else:
            stored_form = self.resolve(first.annotation, registration.scope)
        if stored_form is cls:
            needed = self.needs_format_2
            built_in = self._built_in(cls, cls, registration.scope)
            if cls in ADDRESSES or is_attrs(cls):  # format 1 stores their dumps as plain JSON
                built_in, self.needs_format_2 = None, needed
            node.stored_form = built_in or self.untyped
        elif stored_form is Any or stored_form is object:
            node.stored_form = _any_id() if registration.is_reference else self.untyped
        else:
            node.stored_form = self.compile(stored_form, registration.scope)
        return node

    def _named_alias(self, alias: Any, arguments: tuple[Any, ...], scope: AnnotationScope) -> Node:
        try:
            value = alias.__value__
        except NameError:
            self.needs_format_2 = True
            return self.untyped
        module = getattr(sys.modules.get(alias.__module__), "__dict__", scope.globals)
        inner = AnnotationScope(module, {alias.__name__: alias})
        variables = dict(zip(alias.__type_params__, arguments, strict=False))
        value = substitute(self.resolve(value, inner), variables)
        return self._alias((alias, repr(arguments)), alias.__name__, value, inner)

    def _alias(self, key: Any, name: str, value: Any, scope: AnnotationScope) -> Node:
        if key not in self.seen:
            alias = self.seen[key] = AliasNode(name)
            self.seen[key] = alias.target = self.compile(value, scope)
        return self.seen[key]

    def _union(self, annotations: abc.Sequence[Any], scope: AnnotationScope) -> Node:
        nodes = {self.compile(it, scope): it for it in annotations if it is not msgspec.UnsetType}
        if len(nodes) == 1:
            return next(iter(nodes))
        names = [node.name for node in nodes]
        members = {
            node.name if names.count(node.name) == 1 else _full_name(annotation): node
            for node, annotation in nodes.items()
        }
        if len(members) != len(nodes):
            raise UnsupportedType("has a union of two types with the same name; rename one")
        return UnionNode(members)

    def _literal(self, values: tuple[Any, ...], scope: AnnotationScope) -> Node:
        options = [
            (value, self.compile(type(value), scope).dump(value, Walk(), 0))
            if type(value) not in (NoneType, bool, int, str)
            else (value, value)
            for value in values
        ]
        return ChoiceNode("Literal", options)


def compiler_for(
    registry: Registrations,
    scope: AnnotationScope,
    packages: abc.Collection[str],
    extension: Extension | None = None,
) -> Compiler:
    """A compiler for the annotations of one function. See `UntypedNode` for `packages`."""

    def compile_class(cls: type) -> Node:
        return Compiler(registry, untyped, extension).compile(cls, scope)

    local_classes = [it for it in scope.locals.values() if isinstance(it, type)]
    untyped = UntypedNode(registry, extension, packages, local_classes, compile_class)
    return Compiler(registry, untyped, extension)


def _full_name(annotation: Any) -> str:
    if isinstance(annotation, type):
        return f"{annotation.__module__}.{annotation.__qualname__}"
    return repr(annotation).replace("typing.", "")

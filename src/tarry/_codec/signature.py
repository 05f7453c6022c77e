"""A function's arguments, to one JSON object and back."""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import msgspec

from tarry._codec.annotations import scope_of, signature_of
from tarry._codec.binding import Arguments, Parameters
from tarry._codec.compiler import compiler_for
from tarry._codec.containers import CollectionNode, sorted_json
from tarry._codec.custom import afetch, fetch
from tarry._codec.file_ids import FILE_KEY, escape_non_files
from tarry._codec.format_mark import mark_arguments, needs_format_2, without_mark
from tarry._codec.nodes import (
    JSON_KINDS,
    MAX_BYTES,
    Mismatch,
    Node,
    Unresolved,
    ValueProblem,
    Walk,
    suggestion,
    too_big,
)
from tarry._codec.registry import Registrations, TypeRegistry
from tarry._codec.scalars import STR
from tarry._codec.unions import with_default
from tarry._codec.values import (
    SHORT_JSON,
    ValueCodec,
    compile_for,
    equals_default,
    from_json,
    parse,
    run_node,
    to_json,
)
from tarry._errors import ConfigError, InvalidArgument, TooLarge


class _NeverPassed(Node):
    """For a parameter that a decorator may fill, whose type cannot be stored."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        raise Mismatch(self._reason)

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        raise Mismatch(self._reason)


class _CompiledSignature:
    def __init__(
        self, registry: Registrations, nodes: dict[str, Node], extra: Node | None, marked: bool
    ) -> None:
        self.registry, self.nodes, self.extra = registry, nodes, extra
        self.marked = marked  # the first release cannot run the function, whatever its arguments
        self.verbatim = {name: node.verbatim for name, node in nodes.items()}

    def node(self, name: str) -> Node:
        return self.nodes.get(name) or self.extra or self.nodes[name]

    def is_verbatim(self, values: dict[str, Any]) -> bool:
        verbatim = self.verbatim
        for name in values:
            cls = type(values[name])
            if name not in verbatim or cls not in verbatim[name]:
                return False
            if cls is str and len(values[name]) > SHORT_JSON:
                return False
        return True


class Signature:
    """Annotations are read at first use, and again after a type is registered."""

    def __init__(
        self, types: TypeRegistry, function: Callable[..., Any], name: str, skip: Collection[str]
    ) -> None:
        self._types, self._name = types, name
        self._signature = signature_of(function)
        self._scope = scope_of(function)
        self._is_decorated = hasattr(function, "__wrapped__")
        types.packages |= self._scope.packages()
        self._parameters = Parameters(self._signature, name, skip)
        self._compiled: _CompiledSignature | None = None
        self.names: tuple[str, ...] = self._parameters.names

    @cached_property
    def result(self) -> ValueCodec:
        return ValueCodec(
            self._types, self._signature.return_annotation, self._scope, is_result=True
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The passed arguments, by the names under which they are stored."""
        return self._parameters.bind(args, kwargs)

    def default(self, name: str) -> Any:
        """The parameter's default, or None if it has none."""
        return self._parameters.defaults.get(name)

    def annotation(self, name: str) -> Any:
        """The parameter's resolved annotation, or Any if it has none."""
        self._require(name)
        try:
            return self._scope.resolve(self._signature.parameters[name].annotation)
        except Unresolved:
            return Any

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        compiled = self._compiled
        if compiled is None or compiled.registry is not self._types.registry:
            compiled = self._compile()
        values = self._parameters.bind(args, kwargs)
        if compiled.is_verbatim(values):
            try:
                if len(data := to_json(values)) <= SHORT_JSON:
                    return mark_arguments(data) if compiled.marked else data
            except ValueError:
                pass  # the nodes say what is wrong, and where
        return self._dump(compiled, values)

    def _dump(self, compiled: _CompiledSignature, values: dict[str, Any]) -> bytes:
        if not compiled.marked:
            nodes, walk, parts = compiled.nodes, Walk(MAX_BYTES), {}
            try:
                for name, value in values.items():
                    if name not in nodes:
                        STR.dump(name, walk, 0)
                    parts[name] = (nodes.get(name) or compiled.node(name)).dump(value, walk, 0)
            except (ValueProblem, RecursionError):
                pass  # the second pass stores the value, or says what is wrong
            else:
                return encode_object(parts, f"{self._name}()", walk)
        walk, parts = Walk(MAX_BYTES).extend(), {}
        for name, value in values.items():
            if (node := compiled.nodes.get(name)) is None:
                name = run_node(STR.dump, name, walk, f"{self._name}(): the name of an argument")
                node = compiled.node(name)
            parts[name] = run_node(node.dump, value, walk, self._subject(name))
        return encode_object(parts, f"{self._name}()", walk, compiled.marked)

    def decode(self, data: bytes | msgspec.Raw) -> Arguments:
        """Return the arguments for a call. They are keywords wherever the function allows."""
        compiled, parameters = self._compiled, self._parameters
        if (
            compiled is not None
            and compiled.registry is self._types.registry
            and parameters.all_keywords
        ):
            try:
                values = from_json(data)
            except (msgspec.DecodeError, ValueError, RecursionError):
                values = None
            if (
                type(values) is dict
                and compiled.is_verbatim(values)
                and parameters.complete(values)
            ):
                return (), values
        values, walk = self._load(data)
        if walk and walk.pending:
            values, _ = self._load(data, fetch(walk.pending))
        return parameters.unbind(values)

    def decode_by_name(self, data: bytes | msgspec.Raw) -> dict[str, Any]:
        """Return the arguments that were passed, by the names under which they are stored."""
        values, walk = self._load(data)
        return self._load(data, fetch(walk.pending))[0] if walk and walk.pending else values

    async def adecode(self, data: bytes | msgspec.Raw) -> Arguments:
        values, walk = self._load(data)
        if walk and walk.pending:
            values, _ = self._load(data, await afetch(walk.pending))
        return self._parameters.unbind(values)

    def normalize(self, data: bytes) -> bytes:
        """Check arguments that were encoded without this signature. Loads no reference.

        Raises if `data` is past a limit or would not decode. In the JSON that it returns,
        `file_ids` finds exactly the files that the function will get as a `File`.
        """
        if len(data) > MAX_BYTES:
            raise too_big(MAX_BYTES).error(f"{self._name}(): the JSON of the arguments")
        values, walk = self._load(data)
        if (compiled := self._compile()).marked or (walk and walk.extended):
            return self._dump(compiled, values)
        real_ids = set(walk.file_ids if walk else ())
        # Another program may have written a file with spaces or escapes, which `file_ids` misses.
        return escape_non_files(to_json(from_json(data)) if real_ids else data, real_ids)

    def key(self, data: bytes, names: Sequence[str] | None = None) -> bytes:
        """Return bytes that are the same for equal calls, by position or name. Loads nothing."""
        compiled, parameters = self._compile(), self._parameters
        values, _ = self._load(data)
        for name in names or ():
            self._require(name)
        walk, parts, keyed = Walk(canonical=True), {}, {}
        for name, value in (parameters.defaults | values).items():
            if names is None or (name if name in compiled.nodes else parameters.extra) in names:
                node = compiled.node(name)
                try:
                    parts[name] = run_node(node.dump, value, walk, self._subject(name))
                except (InvalidArgument, TooLarge):
                    # A default that format 1 refuses is left out, whether it was passed or not.
                    default = parameters.defaults.get(name, inspect.Parameter.empty)
                    if equals_default(node, value, default):
                        continue
                keyed[name] = value
        if len(keyed) == len(parts):
            return sorted_json(parts)
        walk = Walk(canonical=True).extend()
        for name, value in keyed.items():
            parts[name] = run_node(compiled.node(name).dump, value, walk, self._subject(name))
        return mark_arguments(sorted_json(parts))

    def _load(
        self, data: bytes | msgspec.Raw, loaded: dict[Any, Any] | None = None
    ) -> tuple[dict[str, Any], Walk | None]:
        compiled = self._compile()
        data = bytes(data)
        marked = needs_format_2(data)
        values = parse(
            without_mark(data) if marked else data, f"{self._name}(): the text of the arguments"
        )
        if type(values) is not dict:
            raise InvalidArgument(
                f"{self._name}(): the arguments must be a JSON object by parameter name, "
                f"got {JSON_KINDS[type(values)]}"
            )
        self._parameters.check(values)
        if not marked:
            if compiled.is_verbatim(values):
                return values, None
            try:
                return self._load_with(compiled, values, Walk(), len(data), loaded)
            except InvalidArgument:
                pass  # another program may have written a value of format 2, with no mark
        return self._load_with(compiled, values, Walk().extend(tags=marked), len(data), loaded)

    def _load_with(
        self,
        compiled: _CompiledSignature,
        items: dict[str, Any],
        walk: Walk,
        size: int,
        loaded: dict[Any, Any] | None,
    ) -> tuple[dict[str, Any], Walk]:
        walk.loaded, walk.union_budget, values = loaded, 32 * size + 10_000, {}
        for name, item in items.items():
            if type(item) in compiled.verbatim.get(name, ()):
                values[name] = item
            else:
                values[name] = run_node(compiled.node(name).load, item, walk, self._subject(name))
        return values, walk

    def _compile(self) -> _CompiledSignature:
        compiled, registry = self._compiled, self._types.registry
        if compiled is None or compiled.registry is not registry:
            compiler = compiler_for(registry, self._scope, self._scope.packages())
            nodes, extra = dict[str, Node](), None
            for name in self.names:
                parameter = self._signature.parameters[name]
                subject = self._subject(name)
                try:
                    node = compile_for(subject, parameter.annotation, self._scope, compiler)
                except ConfigError as error:
                    if parameter.default is parameter.empty or not self._is_decorated:
                        raise
                    node = _NeverPassed(str(error).removeprefix(f"{subject} "))
                if parameter.kind is inspect.Parameter.VAR_KEYWORD:
                    extra = node
                elif parameter.kind is inspect.Parameter.VAR_POSITIONAL:
                    nodes[name] = CollectionNode(tuple, node)
                else:
                    nodes[name] = with_default(node, parameter.default)
            marked = compiler.needs_format_2 or self.result.annotation_needs_format_2()
            compiled = self._compiled = _CompiledSignature(registry, nodes, extra, marked)
        return compiled

    def _subject(self, name: str) -> str:
        return f"{self._name}(): {name[:100]!r}"

    def _require(self, name: str) -> None:
        if name not in self.names:
            raise ConfigError(
                f"{self._name}() has no stored parameter {name!r}{suggestion(name, self.names)}"
            )


def encode_object(parts: dict[str, Any], owner: str, walk: Walk, marked: bool = False) -> bytes:
    """The JSON of dumped arguments. If it is too large, the error names the largest argument."""
    data = to_json(parts)
    if FILE_KEY in data:
        data = escape_non_files(data, set(walk.file_ids))
    if marked or walk.new_forms:
        data = mark_arguments(data)
    if len(data) > MAX_BYTES:
        largest = max(parts, key=lambda name: len(to_json(parts[name])))
        raise too_big(MAX_BYTES).error(f"{owner}: {largest[:100]!r}")
    return data

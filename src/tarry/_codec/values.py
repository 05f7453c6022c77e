"""One value of one annotated type, to bytes and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from tarry._codec.annotations import AnnotationScope
from tarry._codec.compiler import Compiler
from tarry._codec.containers import sorted_json
from tarry._codec.custom import afetch, fetch
from tarry._codec.file_ids import FILE_KEY, escape_non_files
from tarry._codec.nodes import (
    MAX_BYTES,
    TOO_DEEP,
    Node,
    UnsupportedType,
    ValueProblem,
    Walk,
    too_big,
)
from tarry._codec.registry import Registrations, TypeRegistry
from tarry._errors import ConfigError, InvalidArgument, TarryError, TooLarge

to_json = msgspec.json.Encoder().encode
from_json = msgspec.json.Decoder().decode

# JSON of this length cannot hold an int with too many digits. So it needs no check for one.
SHORT_JSON = 4096


def parse(data: bytes | msgspec.Raw, subject: str) -> Any:
    try:
        return from_json(data)
    except RecursionError:
        error: TarryError = TooLarge(f"{subject} {TOO_DEEP}")
    except UnicodeError:
        error = InvalidArgument(f"{subject} is not valid UTF-8")
    except msgspec.DecodeError as problem:
        error = InvalidArgument(f"{subject} is not valid JSON ({problem})")
    raise error


def run_node(step: Callable[[Any, Walk, int], Any], item: Any, walk: Walk, subject: str) -> Any:
    """Run a node's dump or load, and turn a `ValueProblem` into an error about `subject`."""
    walk.subject = subject
    try:
        return step(item, walk, 0)
    except ValueProblem as problem:
        error = problem.error(subject)
    except RecursionError:
        error = TooLarge(f"{subject} {TOO_DEEP}")
    # Raised outside `except`, so that it has no __context__. Error reporters would show its values.
    raise error


def compile_for(subject: str, annotation: Any, scope: AnnotationScope, compiler: Compiler) -> Node:
    try:
        return compiler.compile(scope.resolve(annotation), scope)
    except UnsupportedType as problem:
        raise ConfigError(f"{subject} {problem}") from None


class _CompiledValue(NamedTuple):
    registry: Registrations
    node: Node
    native: Callable[[bytes], Any] | None


class ValueCodec:
    """`what` starts each error message, as in "export(): the result"."""

    def __init__(self, types: TypeRegistry, annotation: Any, scope: AnnotationScope) -> None:
        self._types, self._annotation, self._scope = types, annotation, scope
        self._compiled: _CompiledValue | None = None

    def _compile(self, what: str) -> _CompiledValue:
        compiled, registry = self._compiled, self._types.registry
        if compiled is None or compiled.registry is not registry:
            node = compile_for(what, self._annotation, self._scope, Compiler(registry))
            try:
                annotation = self._scope.resolve(self._annotation)
                native = msgspec.json.Decoder(annotation).decode if node.native else None
            except (TypeError, NameError):  # msgspec does not support every form of annotation
                native = None
            compiled = self._compiled = _CompiledValue(registry, node, native)
        return compiled

    def encode(self, value: Any, what: str, limit: int = MAX_BYTES) -> bytes:
        node = self._compile(what).node
        if value is None and type(None) in node.verbatim:
            return b"null"
        walk = Walk(limit)
        data = to_json(run_node(node.dump, value, walk, what))
        if FILE_KEY in data:
            data = escape_non_files(data, set(walk.file_ids))
        if len(data) > limit:
            raise too_big(limit).error(what)
        return data

    def decode(self, data: bytes, what: str) -> Any:
        value, walk = self._load(data, what, None)
        return self._load(data, what, fetch(walk.pending))[0] if walk and walk.pending else value

    async def adecode(self, data: bytes, what: str) -> Any:
        value, walk = self._load(data, what, None)
        if walk and walk.pending:
            return self._load(data, what, await afetch(walk.pending))[0]
        return value

    def _load(
        self, data: bytes, what: str, loaded: dict[Any, Any] | None
    ) -> tuple[Any, Walk | None]:
        _, node, native = self._compile(what)
        if native:
            try:
                return native(data), None
            except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
                pass  # the node says what is wrong, without showing the value
        walk = Walk(lenient=True)
        walk.loaded = loaded
        return run_node(node.load, parse(data, what), walk, what), walk

    def key(self, value: Any, what: str) -> bytes:
        """Return bytes that are the same for equal values in any process, and differ otherwise.

        True and 1 count as different, because a function can tell them apart. So does one
        instant in two time zones.
        """
        walk = Walk(MAX_BYTES, canonical=True)
        return sorted_json(run_node(self._compile(what).node.dump, value, walk, what))

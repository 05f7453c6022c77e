"""One value of one annotated type, to bytes and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from tarry._codec.annotations import Scope
from tarry._codec.compiler import Compiler
from tarry._codec.containers import sorted_json
from tarry._codec.custom import afetch, fetch
from tarry._codec.file_ids import FILE_KEY, escape_non_files
from tarry._codec.nodes import MAX_BYTES, TOO_DEEP, Node, Problem, Unsupported, Walk, too_big
from tarry._codec.registry import Registrations, TypeRegistry
from tarry._errors import ConfigError, InvalidArgument, TarryError, TooLarge

to_json = msgspec.json.Encoder().encode
from_json = msgspec.json.Decoder().decode

# JSON this short holds no int with too many digits, so verbatim values need no further check.
SHORT = 4096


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


def apply(step: Callable[[Any, Walk, int], Any], item: Any, walk: Walk, subject: str) -> Any:
    """Run a node's dump or load, and turn its complaint into an error about `subject`."""
    walk.subject = subject
    try:
        return step(item, walk, 0)
    except Problem as problem:
        error = problem.error(subject)
    except RecursionError:
        error = TooLarge(f"{subject} {TOO_DEEP}")
    # Raised out here so that it has no __context__, where error reporters would find values.
    raise error


def compile_for(subject: str, annotation: Any, scope: Scope, compiler: Compiler) -> Node:
    try:
        return compiler.compile(scope.resolve(annotation), scope)
    except Unsupported as problem:
        raise ConfigError(f"{subject} {problem}") from None


class _Plan(NamedTuple):
    registry: Registrations
    node: Node
    native: Callable[[bytes], Any] | None


class ValueCodec:
    """`what` starts each error message, as in "export(): the result"."""

    def __init__(self, types: TypeRegistry, annotation: Any, scope: Scope) -> None:
        self._types, self._annotation, self._scope = types, annotation, scope
        self._plan: _Plan | None = None

    def _planned(self, what: str) -> _Plan:
        plan, registry = self._plan, self._types.registry
        if plan is None or plan.registry is not registry:
            node = compile_for(what, self._annotation, self._scope, Compiler(registry))
            try:
                annotation = self._scope.resolve(self._annotation)
                native = msgspec.json.Decoder(annotation).decode if node.native else None
            except (TypeError, NameError):  # msgspec knows fewer ways to spell a type
                native = None
            plan = self._plan = _Plan(registry, node, native)
        return plan

    def encode(self, value: Any, what: str, limit: int = MAX_BYTES) -> bytes:
        node = self._planned(what).node
        if value is None and type(None) in node.verbatim:
            return b"null"
        walk = Walk(limit)
        data = to_json(apply(node.dump, value, walk, what))
        if FILE_KEY in data:
            data = escape_non_files(data, set(walk.file_ids))
        if len(data) > limit:
            raise too_big(limit).error(what)
        return data

    def decode(self, data: bytes, what: str) -> Any:
        value, walk = self._load(data, what, None)
        return self._load(data, what, fetch(walk.wanted))[0] if walk and walk.wanted else value

    async def adecode(self, data: bytes, what: str) -> Any:
        value, walk = self._load(data, what, None)
        if walk and walk.wanted:
            return self._load(data, what, await afetch(walk.wanted))[0]
        return value

    def _load(
        self, data: bytes, what: str, loaded: dict[Any, Any] | None
    ) -> tuple[Any, Walk | None]:
        _, node, native = self._planned(what)
        if native:
            try:
                return native(data), None
            except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
                pass  # the node says what is wrong, without showing the value
        walk = Walk(lenient=True)
        walk.loaded = loaded
        return apply(node.load, parse(data, what), walk, what), walk

    def key(self, value: Any, what: str) -> bytes:
        """Bytes that equal values share in any process, and different values never do.

        A function can tell True from 1, and one instant from itself in another zone, so those
        count as different.
        """
        walk = Walk(MAX_BYTES, canonical=True)
        return sorted_json(apply(self._planned(what).node.dump, value, walk, what))

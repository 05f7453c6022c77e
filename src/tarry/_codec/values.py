"""One value of one annotated type, to bytes and back."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import msgspec

from tarry._codec.annotations import AnnotationScope
from tarry._codec.compiler import Compiler, compiler_for
from tarry._codec.containers import sorted_json
from tarry._codec.custom import afetch, fetch
from tarry._codec.file_ids import FILE_KEY, escape_non_files
from tarry._codec.format_mark import VALUE_MARK, mark_value, needs_format_2, without_mark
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
from tarry._codec.unions import with_default
from tarry._codec.untyped import Extension
from tarry._errors import ConfigError, InvalidArgument, TarryError, TooLarge

to_json = msgspec.json.Encoder().encode
from_json = msgspec.json.Decoder().decode

# JSON of this length cannot hold an int with too many digits. So it needs no check for one.
SHORT_JSON = 4096

_REFUSED: Any = object()
_NATIVE_ERRORS = (msgspec.DecodeError, ValueError, TypeError, RecursionError)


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
        return compiler.compile(compiler.resolve(annotation, scope), scope)
    except UnsupportedType as problem:
        raise ConfigError(f"{subject} {problem}") from None


def extended_key(node: Node, value: Any, subject: str) -> bytes:
    """The key of a value that format 1 refuses. The mark keeps it apart from older keys."""
    walk = Walk(MAX_BYTES, canonical=True).extend()
    key = sorted_json(run_node(node.dump, value, walk, subject))
    return mark_value(key) if walk.new_forms else key


def equals_default(node: Node, value: Any, default: Any) -> bool:
    """For a value that format 1 refuses. Its keys leave such a default out, and must stay so."""
    if value is default or default is inspect.Parameter.empty:
        return value is default
    try:
        return extended_key(node, value, "") == extended_key(node, default, "")
    except (InvalidArgument, TooLarge):
        return False


@dataclass(slots=True)
class _CompiledValue:
    registry: Registrations
    node: Node
    native: Callable[[bytes], Any] | None
    needs_format_2: bool


class ValueCodec:
    """`what` starts each error message, as in "export(): the result".

    Args:
        default: The default, if the value is an argument.
        is_result: Accept None, and treat an unsupported annotation as absent. The work is done
            by then, so a refusal prevents nothing.
        packages: Those whose classes need no annotation. By default, the package of `scope`.
    """

    def __init__(
        self,
        types: TypeRegistry,
        annotation: Any,
        scope: AnnotationScope,
        extension: Extension | None = None,
        *,
        default: Any = inspect.Parameter.empty,
        is_result: bool = False,
        packages: Collection[str] | None = None,
    ) -> None:
        self._types, self._annotation, self._scope = types, annotation, scope
        self._extension, self._is_result = extension, is_result
        self._default = None if is_result else default
        if packages is None:
            types.packages |= scope.packages()
        self._packages = packages or scope.packages() or types.packages
        self._compiled: _CompiledValue | None = None

    def _compile(self, what: str) -> _CompiledValue:
        compiled, registry = self._compiled, self._types.registry
        if compiled is None or compiled.registry is not registry:
            compiler = compiler_for(registry, self._scope, self._packages, self._extension)
            try:
                node = compile_for(what, self._annotation, self._scope, compiler)
            except ConfigError:
                if not self._is_result:
                    raise
                node, compiler.needs_format_2 = compiler.untyped, True
            native = self._native() if node.native and not compiler.needs_format_2 else None
            compiled = self._compiled = _CompiledValue(
                registry, with_default(node, self._default), native, compiler.needs_format_2
            )
        return compiled

    def _native(self) -> Callable[[bytes], Any] | None:
        try:
            return msgspec.json.Decoder(self._scope.resolve(self._annotation)).decode
        except (TypeError, NameError):  # msgspec does not support every form of annotation
            return None

    def annotation_needs_format_2(self) -> bool:
        """Whether the first release refuses the annotation, whatever the value is."""
        return self._compile("").needs_format_2

    def encode(self, value: Any, what: str, limit: int = MAX_BYTES) -> bytes:
        compiled = self._compile(what)
        node, marked = compiled.node, compiled.needs_format_2
        if value is None and type(None) in node.verbatim:
            return b"null"
        walk = Walk(limit)
        try:
            dumped = _REFUSED if marked else node.dump(value, walk, 0)
        except (ValueProblem, RecursionError):
            dumped = _REFUSED  # if it is past a limit, the second pass reports that
        if dumped is _REFUSED:
            walk = Walk(limit).extend()
            dumped = run_node(node.dump, value, walk, what)
            marked = marked or walk.new_forms > 0
        data = to_json(dumped)
        if FILE_KEY in data:
            data = escape_non_files(data, set(walk.file_ids))
        if len(data) > limit:
            raise too_big(limit).error(what)
        return mark_value(data) if marked else data

    def decode(self, data: bytes, what: str) -> Any:
        compiled = self._compiled
        if compiled and compiled.native and compiled.registry is self._types.registry:
            try:
                if not data.startswith(VALUE_MARK):
                    return compiled.native(data)
            except _NATIVE_ERRORS:
                pass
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
        compiled = self._compile(what)
        node, native = compiled.node, compiled.native
        marked = needs_format_2(data)
        if native and not marked:
            try:
                return native(data), None
            except _NATIVE_ERRORS:
                pass  # the node says what is wrong, without showing the value
        if not marked:
            walk = Walk(lenient=True)
            walk.loaded = loaded
            try:
                return run_node(node.load, parse(data, what), walk, what), walk
            except InvalidArgument:
                pass  # another program may have written a value of format 2, with no mark
        walk = Walk(lenient=True).extend(tags=marked)
        walk.loaded = loaded
        data = without_mark(data) if marked else data
        return run_node(node.load, parse(data, what), walk, what), walk

    def key(self, value: Any, what: str) -> bytes:
        """Return bytes that are the same for equal values in any process, and differ otherwise.

        True and 1 count as different, because a function can tell them apart. So does one
        instant in two time zones.
        """
        node = self._compile(what).node
        try:
            return sorted_json(node.dump(value, Walk(MAX_BYTES, canonical=True), 0))
        except (ValueProblem, RecursionError):
            pass
        return extended_key(node, value, what)

    def argument_key(self, value: Any, what: str) -> bytes | None:
        """Like `key`, but None for a default that format 1 refuses, such as a sentinel."""
        node = self._compile(what).node
        try:
            return sorted_json(node.dump(value, Walk(MAX_BYTES, canonical=True), 0))
        except (ValueProblem, RecursionError):
            pass
        return (
            None if equals_default(node, value, self._default) else extended_key(node, value, what)
        )

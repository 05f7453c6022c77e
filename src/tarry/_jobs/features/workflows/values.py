"""Encoding the values of steps and signals."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tarry._codec import Codec, MissingReference, ValueCodec
from tarry._codec.annotations import AnnotationScope, scope_of, signature_of
from tarry._codec.class_names import package_of
from tarry._core.core import Core
from tarry._errors import DecryptionFailed, InvalidArgument, TooLarge
from tarry._jobs.model.control import Abort


def codec_for(codec: Codec, function: Callable[..., Any]) -> ValueCodec:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    if inspect.ismethod(function):
        function = function.__func__
    scope = scope_of(function)
    # A library's function can return the application's classes too.
    packages = frozenset(scope.packages() | codec.packages)
    is_annotated = inspect.isfunction(function) or inspect.isclass(function)
    if not scope.locals:
        if not is_annotated or function.__name__ == "<lambda>":
            return _lasting_codec(codec, None, packages)
        if "<locals>" not in function.__qualname__:  # the cache must not keep a closure alive
            return _lasting_codec(codec, function, packages)
    return _new_codec(codec, function if is_annotated else None, scope, packages)


@functools.lru_cache(1024)  # to make a codec takes longer than all the rest of a small step
def _lasting_codec(
    codec: Codec, function: Callable[..., Any] | None, packages: frozenset[str]
) -> ValueCodec:
    scope = AnnotationScope({}, {}) if function is None else scope_of(function)
    return _new_codec(codec, function, scope, packages)


def _new_codec(
    codec: Codec,
    function: Callable[..., Any] | None,
    scope: AnnotationScope,
    packages: frozenset[str],
) -> ValueCodec:
    annotation: Any = Any if function is None else function
    if inspect.isfunction(function):
        annotation = signature_of(function).return_annotation
    return ValueCodec(codec, annotation, scope, is_result=True, packages=packages)


def encode(core: Core, name: str, function: Callable[..., Any], value: object) -> bytes:
    try:
        return codec_for(core.codec, function).encode(value, f"step {name!r}: the value")
    except (InvalidArgument, TooLarge) as error:
        raise Abort(str(error)) from error  # a retry would only repeat the step


def encode_signal(core: Core, name: str, value: object) -> bytes:
    """The sender has no annotation, and may know no task. So the value's own package counts."""
    packages = frozenset({*core.codec.packages, package_of(type(value).__module__)})
    return _lasting_codec(core.codec, None, packages).encode(value, f"signal {name!r}: the value")


def decode(core: Core, name: str, codec: ValueCodec, stored: bytes) -> Any:
    try:
        return codec.decode(core.cipher.open(stored), f"step {name!r}: the stored value")
    except (InvalidArgument, TooLarge, DecryptionFailed, MissingReference) as error:
        message = str(error) if repr(name) in str(error) else f"step {name!r}: {error}"
    # A retry would read the same value. No cause, because that may quote the value.
    raise Abort(message)

"""Reading annotations: strings, names local to a function, and type variables."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from tarry._codec.class_names import package_of
from tarry._codec.nodes import Unresolved


class AnnotationScope(NamedTuple):
    """The names that a string annotation can use."""

    globals: dict[str, Any]
    locals: dict[str, Any]

    def resolve(self, annotation: Any) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        holder: Any = SimpleNamespace(__annotations__={"it": annotation})
        try:
            annotations = typing.get_type_hints(
                holder, self.globals, self.locals, include_extras=True
            )
        except Exception as error:
            raise Unresolved(
                f"has the annotation {annotation!r}, which cannot be resolved ({error}); "
                "define or import it at module level, outside `if TYPE_CHECKING`"
            ) from None
        return annotations["it"]

    def packages(self) -> set[str]:
        """The top-level package of the function. Empty if there is none, or it is tarry's own."""
        name = self.globals.get("__name__")
        return {package_of(name)} - {"tarry"} if name else set()

    def inside(self, cls: type) -> "AnnotationScope":
        outer = self.locals if "<locals>" in cls.__qualname__ else {}
        nested = {name: item for name, item in vars(cls).items() if isinstance(item, type)}
        module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        return AnnotationScope(module, outer | nested | _type_parameters(cls) | {cls.__name__: cls})


Resolve = Callable[[Any, AnnotationScope], Any]


def _type_parameters(owner: Any) -> dict[str, Any]:
    return {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}


def scope_of(function: Callable[..., Any]) -> AnnotationScope:
    """Return the names for its annotations. Local names need their function to be running."""
    inner: Any = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inspect.unwrap(inner.func)
    module = sys.modules.get(getattr(inner, "__module__", None) or "")
    globals_ = getattr(inner, "__globals__", None) or getattr(module, "__dict__", {})
    names = _type_parameters(inner)
    qualname = getattr(inner, "__qualname__", "")
    frame: FrameType | None = sys._getframe() if "<locals>" in qualname else None
    while frame:
        if frame.f_globals is globals_ and qualname.startswith(f"{frame.f_code.co_qualname}.<l"):
            # Only types are kept, so that the frame's other objects can be freed.
            names = {name: it for name, it in frame.f_locals.items() if _is_typelike(it)} | names
        frame = frame.f_back
    return AnnotationScope(globals_, names)


def _is_typelike(item: Any) -> bool:
    cls = type(item)
    return issubclass(cls, type | ModuleType) or cls.__module__ in (
        "types",
        "typing",
        "typing_extensions",
    )


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def substitute(annotation: Any, variables: Mapping[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return variables.get(annotation, annotation)
    if variables and get_origin(annotation) and getattr(annotation, "__parameters__", ()):
        return annotation[tuple(variables.get(it, it) for it in annotation.__parameters__)]
    return annotation


def _each_annotation(cls: type, scope: AnnotationScope, resolve: Resolve) -> dict[str, Any]:
    found = {}
    for base in reversed(cls.__mro__):
        inside = AnnotationScope(scope.inside(base).globals, scope.locals)
        for name, annotation in _own_annotations(base).items():
            found[name] = resolve(annotation, inside)
    return found


def _own_annotations(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        return get_annotations(cls, format=Format.FORWARDREF)
    return inspect.get_annotations(cls)


def field_annotations(
    cls: type, arguments: tuple[Any, ...], scope: AnnotationScope, resolve: Resolve
) -> dict[str, Any]:
    """A class's annotations, with the type variables of it and its bases filled in."""
    try:
        annotations = typing.get_type_hints(cls, localns=scope.locals, include_extras=True)
    except Exception:  # one annotation that cannot be resolved must not hide the others
        annotations = _each_annotation(cls, scope, resolve)
    variables: dict[Any, dict[Any, Any]] = {}

    def bind(owner: Any, given: tuple[Any, ...]) -> None:
        bound = dict(zip(getattr(owner, "__parameters__", ()), given, strict=False))
        variables.setdefault(owner, bound)
        for base in vars(owner).get("__orig_bases__", owner.__bases__):
            if isinstance(origin := get_origin(base) or base, type):
                bind(origin, tuple(substitute(it, bound) for it in get_args(base)))

    bind(cls, arguments)
    if not any(variables.values()):
        return annotations
    # A TypedDict copies its bases' annotations, so there the most distant base defines them.
    owners = list(variables)[::-1] if issubclass(cls, dict) else cls.__mro__
    for name, annotation in annotations.items():
        owner = next(owner for owner in owners if name in _own_annotations(owner))
        annotations[name] = substitute(annotation, variables.get(owner, {}))
    return annotations

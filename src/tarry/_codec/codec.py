"""An app's entry point to encoding: it makes the codecs for values and for arguments."""

from collections.abc import Callable, Collection
from typing import Any

from tarry._codec.annotations import AnnotationScope
from tarry._codec.registry import TypeRegistry
from tarry._codec.signature import Signature
from tarry._codec.values import ValueCodec


class Codec(TypeRegistry):
    """Needs no lock under threads or fork. At worst, a race compiles an annotation twice."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[Any, ValueCodec] = {}

    def value(self, annotation: Any) -> ValueCodec:
        try:
            return self._values[annotation]
        except KeyError:
            made = ValueCodec(self, annotation, AnnotationScope({}, {}))
            return self._values.setdefault(annotation, made)
        except TypeError:  # Annotated with unhashable metadata
            return ValueCodec(self, annotation, AnnotationScope({}, {}))

    def signature(
        self, function: Callable[..., Any], name: str, skip: Collection[str] = ()
    ) -> Signature:
        """`skip` names the parameters that are supplied when the function runs, and not stored."""
        return Signature(self, function, name, skip)

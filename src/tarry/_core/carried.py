"""Context variables that travel from a request to its jobs and cached calls."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec

from tarry._codec import Codec
from tarry._errors import ConfigError

_UNSET: Any = object()

Source = Callable[[str], Any]  # from the name of the task being enqueued to the value to carry


class _Variable(NamedTuple):
    variable: ContextVar[Any]
    annotation: Any
    keyed: bool
    source: Source | None


class Carried:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.variables: dict[str, _Variable] = {}

    def add(
        self, variable: ContextVar[Any], annotation: Any, keyed: bool, source: Source | None = None
    ) -> None:
        if not isinstance(variable, ContextVar):
            raise ConfigError(f"carry() takes a ContextVar, got {variable!r}")
        known = self.variables.get(variable.name)
        if known and known.variable is not variable:
            raise ConfigError(f"two carried variables are named {variable.name!r}: rename one")
        self.variables[variable.name] = _Variable(variable, annotation, keyed, source)

    def capture(self, task: str | None = None) -> dict[str, msgspec.Raw]:
        """The encoded values of the variables that are set, for a call of `task` if given."""
        return {
            name: msgspec.Raw(self._codec.value(annotation).encode(value, f"carried {name!r}"))
            for name, (variable, annotation, _, source) in self.variables.items()
            if (value := source(task) if source and task else variable.get(_UNSET)) is not _UNSET
        }

    def restore(self, captured: Mapping[str, msgspec.Raw]) -> None:
        """Set captured values in the current context. Ones that are no longer carried are left."""
        for name, data in captured.items():
            if known := self.variables.get(name):
                decoder = self._codec.value(known.annotation)
                known.variable.set(decoder.decode(bytes(data), f"carried {name!r}"))

    async def arestore(self, captured: Mapping[str, msgspec.Raw]) -> None:
        """Like `restore`, on a loop: loading a reference may block, or need to be awaited."""
        for name, data in captured.items():
            if known := self.variables.get(name):
                decoder = self._codec.value(known.annotation)
                known.variable.set(await decoder.adecode(bytes(data), f"carried {name!r}"))

    def key(self) -> bytes:
        """The current values' part of a unique, debounce or cache key. Empty if there are none."""
        parts = sorted(
            (name, self._codec.value(annotation).key(value, f"carried {name!r}"))
            for name, (variable, annotation, keyed, _) in self.variables.items()
            if keyed and (value := variable.get(_UNSET)) is not _UNSET
        )
        return msgspec.msgpack.encode(parts) if parts else b""

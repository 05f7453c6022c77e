"""Context variables that travel from a request to its jobs and cached calls."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import msgspec

from tarry._codec import Codec
from tarry._errors import ConfigError

UNSET: Any = object()

# Gives the value to carry, or UNSET, in the variable's place. During an enqueue it gets the names
# of the task and of the queue. Otherwise it gets None for both.
Source = Callable[[str | None, str | None], Any]


class Scope(AbstractContextManager[Any], AbstractAsyncContextManager[Any], Protocol):
    """What a framework does around each request, such as renewing its database connections."""


class _Variable(NamedTuple):
    variable: ContextVar[Any]
    annotation: Any
    keyed: bool
    source: Source | None

    def get(self, task: str | None = None, queue: str | None = None) -> Any:
        return self.source(task, queue) if self.source else self.variable.get(UNSET)


class Carried:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.variables: dict[str, _Variable] = {}
        # Entered before `restore`, which may already need the framework to load a reference.
        self.scope: Callable[[], Scope] | None = None

    def add(
        self, variable: ContextVar[Any], annotation: Any, keyed: bool, source: Source | None = None
    ) -> None:
        if not isinstance(variable, ContextVar):
            raise ConfigError(f"carry() takes a ContextVar, got {variable!r}")
        known = self.variables.get(variable.name)
        if known and known.variable is not variable:
            raise ConfigError(f"two carried variables are named {variable.name!r}: rename one")
        self.variables[variable.name] = _Variable(variable, annotation, keyed, source)

    def capture(self, task: str | None = None, queue: str | None = None) -> dict[str, msgspec.Raw]:
        """The encoded values of the variables that are set, for a call of `task` if given."""
        return {
            name: msgspec.Raw(self._codec.value(it.annotation).encode(value, f"carried {name!r}"))
            for name, it in self.variables.items()
            if (value := it.get(task, queue)) is not UNSET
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
            (name, self._codec.value(it.annotation).key(value, f"carried {name!r}"))
            for name, it in self.variables.items()
            if it.keyed and (value := it.get()) is not UNSET
        )
        return msgspec.msgpack.encode(parts) if parts else b""

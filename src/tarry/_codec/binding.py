"""Matching a call's arguments to parameter names, and back."""

import inspect
from collections.abc import Collection
from inspect import Parameter
from typing import Any

from tarry._codec.nodes import describe, suggestion
from tarry._errors import InvalidArgument

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# What **kwargs collects is stored beside the named arguments. This prefix marks a keyword that
# is also the name of a positional-only parameter or of *args.
ESCAPE = "**"


class Parameters:
    def __init__(self, signature: inspect.Signature, owner: str, skip: Collection[str]) -> None:
        self.owner, self.skip = owner, frozenset(skip)
        every = list(signature.parameters.values())
        kept = [it for it in every if it.name not in self.skip]

        def of_kind(*kinds: Any) -> list[str]:
            return [it.name for it in kept if it.kind in kinds]

        self.names = tuple(it.name for it in kept)
        self.rest = next(iter(of_kind(Parameter.VAR_POSITIONAL)), None)
        self.extra = next(iter(of_kind(Parameter.VAR_KEYWORD)), None)
        self.stored = frozenset(self.names) - {self.extra}
        self.keywords = frozenset(of_kind(Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY))
        self.all_keywords = self.keywords == frozenset(self.names)
        self.positional = [it for it in every if it.kind < Parameter.VAR_POSITIONAL]
        self.positions = tuple(it.name for it in self.positional)
        self.defaults = {it.name: it.default for it in kept if it.default is not it.empty}
        if self.rest:
            self.defaults[self.rest] = ()
        self.required = self.stored - self.defaults.keys()
        # The numbers of positional arguments that make a valid call by themselves.
        self.counts = frozenset(
            count
            for count in range(len(self.positions) + 1)
            if self.required <= set(self.positions[:count]) <= self.stored
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the passed arguments by the names under which they are stored."""
        positions, values, index = self.positions, {}, 0
        if not kwargs and len(args) in self.counts:
            for value in args:  # twice as fast as dict(zip()) for a few arguments
                values[positions[index]] = value
                index += 1
            return values
        values = dict(zip(positions, args, strict=False))
        if len(args) > len(positions):
            if not self.rest:
                names = ", ".join(name for name in positions if name in self.stored)
                raise self._error(f"too many positional arguments ({len(args)}) for ({names})")
            values[self.rest] = tuple(args[len(positions) :])
        for name, value in kwargs.items():
            if name in self.keywords:
                if name in values:
                    raise self._error(f"{name!r} was given twice, by position and by name")
            elif name in self.stored and not self.extra:
                raise self._error(f"{name!r} can only be given by position")
            elif self.extra and (name in self.stored or name.startswith(ESCAPE)):
                name = ESCAPE + name
            values[name] = value
        self.check(values)
        return values

    def complete(self, values: dict[str, Any]) -> bool:
        """Whether no required argument is missing. All names in `values` must be parameters."""
        return len(values) == len(self.stored) or values.keys() >= self.required

    def check(self, values: dict[str, Any]) -> None:
        if not values.keys() <= self.stored:
            for name in values:
                if name.startswith(ESCAPE) and name.removeprefix(ESCAPE) in self.keywords:
                    raise self._error(f"there is no parameter {name!r}")
                if name in self.skip or name.removeprefix(ESCAPE) in self.skip:
                    raise self._error(f"{name!r} is supplied when the job runs; leave it out")
                if name not in self.stored and not self.extra:
                    advice = (
                        suggestion(name, self.stored) or f"; it takes ({', '.join(self.names)})"
                    )
                    raise self._error(f"there is no parameter {describe(name)}{advice}")
        if not values.keys() >= self.required:
            missing = [repr(it) for it in self.names if it in self.required and it not in values]
            verb = "is" if len(missing) == 1 else "are"
            raise self._error(f"{', '.join(missing)} {verb} missing")

    def unbind(self, values: dict[str, Any]) -> Arguments:
        if self.all_keywords:
            return (), values
        rest = values.pop(self.rest, ()) if self.rest else ()
        leading = self.positional
        if not rest:
            leading = [it for it in leading if it.kind is Parameter.POSITIONAL_ONLY]
            while leading and leading[-1].name not in values:
                leading.pop()
        # A skipped parameter with no default is left for the caller to put in front.
        args = [
            values.pop(it.name, it.default)
            for it in leading
            if it.name in values or it.default is not it.empty
        ]
        return (*args, *rest), {name.removeprefix(ESCAPE): it for name, it in values.items()}

    def _error(self, message: str) -> InvalidArgument:
        return InvalidArgument(f"{self.owner}(): {message}")

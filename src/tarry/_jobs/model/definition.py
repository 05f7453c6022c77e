"""A registered task: its function, name, options and signature."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from tarry._codec import Codec
from tarry._core import callables, checks
from tarry._errors import ConfigError, InvalidArgument
from tarry._jobs.model.injection import dependencies, has_async_dependency, with_dependencies
from tarry._jobs.model.policy import ALL_ARGUMENTS, KEEP, Policy

S = TypeVar("S")

ITEM = "__tarry_item__"  # an attribute of a bulk task's function


class BulkItem(NamedTuple):
    parameter: str
    fields: frozenset[str]  # the attributes that its type is known to have


class Definition:
    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any], codec: Codec
    ) -> None:
        self.declaration = callables.Declaration(_checked(function))
        self.is_async = callables.is_async(function) or (
            # The wrapper is unclear, but only an async task can have this dependency.
            callables.is_async(inspect.unwrap(function)) and has_async_dependency(function)
        )
        self.set_function(function)
        function = self.function
        self.name = checks.name(
            options.get("name") or callables.default_name(function), "a task's name"
        )
        self.item: BulkItem | None = vars(function).get(ITEM)
        self.policy = policy = Policy(options)
        self.names = list(dict.fromkeys([self.name, *policy.aliases]))
        self.signature = codec.signature(function, function.__name__, dependencies(function))
        self.result_label = f"{function.__name__}(): the result"
        self.require_parameters(name for name in policy.hidden if name != ALL_ARGUMENTS)
        # A thread cannot be stopped, so a timeout needs a process that can be killed.
        timed = bool(policy.timeout or policy.soft_timeout)
        self.isolated = policy.isolate or (timed and not self.is_async)
        self.wrapped = bool(policy.middleware or policy.breaker or timed)
        self.keep = None if policy.keep == KEEP else policy.keep

        # A feature may switch these on in `Feature.configure`.
        self.has_metadata = bool(policy.hidden or self.keep is not None)  # calls `describe_call`
        self.checked_at_admission = policy.expires is not None  # calls `admit`
        self.counted_at_admission = False  # the same, but the job is read only if `admit` saves it
        self.admitted_just_before_start = False  # not while the job still waits for a process
        self.has_key_paths = False  # its calls keep the caller's arguments; see `CallSettings`
        self.keyed = ""  # see `JobMetadata.keyed`
        self._settings: dict[type, Any] = {}

    def set_function(self, function: Callable[..., Any]) -> None:
        """Set what jobs call. A class method is set again once its class exists."""
        try:
            self.function = callables.as_function(function)
        except ValueError as error:
            name = callables.short_name(function)
            raise ConfigError(f"the parameters of {name}() cannot be read: {error}") from None
        self.call = with_dependencies(self.function, self.is_async)

    def add_settings(self, settings: object) -> None:
        """Keep what a feature has read from this task's options."""
        self._settings[type(settings)] = settings

    def add_keyed_option(self, option: str) -> None:
        """A job that was stored without this option's key is given one by `Feature.admit`."""
        self.keyed, self.has_metadata = self.keyed + option[0], True

    def settings(self, kind: type[S]) -> S | None:
        return self._settings.get(kind)

    def require_parameters(self, names: Iterable[str]) -> None:
        """Raise unless the function has these parameters, which an option has named."""
        for name in names:
            if name not in self.signature.names:
                raise InvalidArgument(f"{self.function.__name__}() has no parameter {name!r}")

    def renamed(self, key: str) -> list[str]:
        """Given a record's key, kind/task/digest, return it under each other name of this task."""
        if len(self.names) == 1:
            return []
        kind, digest = key.partition("/")[0], key.rpartition("/")[2]
        return [other for name in self.names if (other := f"{kind}/{name}/{digest}") != key]


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, type):
        raise ConfigError(
            f"a task must be a function, got {function!r}. Give options by keyword, "
            "as in @app.task(name=...)"
        )
    name = callables.short_name(function)
    if callables.is_generator(function):
        raise ConfigError(f"{name}() is a generator, so calling it runs nothing")
    return function

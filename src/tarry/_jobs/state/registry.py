"""An app's tasks, by name and by alias."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from tarry._codec import Codec
from tarry._errors import ConfigError, InvalidArgument
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.policy import OPTIONS
from tarry._jobs.state.hooks import Feature


class TaskRegistry(dict[str, Definition]):
    def __init__(self, codec: Codec, features: Sequence[Feature]) -> None:
        self._codec, self._features = codec, features
        self.missing_in_children: set[str] = set()  # after a deploy, children import newer code
        self.defaults: dict[str, Any] = {}  # options for every task that doesn't set them

    def define(
        self, function: Callable[..., Any], options: Mapping[str, Any], *, internal: bool = False
    ) -> Definition:
        """Register a task. An `internal` one is tarry's own, and does not get the defaults."""
        options = options if internal else {**self.defaults, **options}
        known = OPTIONS.union(*(feature.options for feature in self._features))
        for option in options.keys() - known:
            guess = "".join(f". Did you mean {g!r}?" for g in get_close_matches(option, known, 1))
            raise InvalidArgument(f"a task has no option {option!r}{guess}")
        task = Definition(function, options, self._codec)
        for name in task.names:
            if name in self and not task.declaration.repeats(self[name].declaration):
                raise ConfigError(
                    f"two tasks are named {name!r}, and their code or the values that they "
                    "capture differ: give one another name="
                )
        for feature in self._features:
            feature.configure(task, options)
        self.update(dict.fromkeys(task.names, task))
        return task

    def runnable(self, name: str) -> Definition | None:
        """Return the task of this name, if this worker can run it."""
        return None if name in self.missing_in_children else self.get(name)

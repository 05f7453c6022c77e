"""A registered task: its function, name, options and signature."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tarry._codec import Codec
from tarry._core import checks
from tarry._errors import ConfigError, InvalidArgument
from tarry._jobs.depends import dependencies, with_dependencies
from tarry._jobs.policy import KEEP, Policy, TaskOptions


class Definition:
    def __init__(self, function: Callable[..., Any], options: TaskOptions, codec: Codec) -> None:
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            raise ConfigError(
                f"a task must be a function, got {function!r}. Give options by keyword, "
                "as in @app.task(name=...)"
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{function.__name__}() is a generator, so calling it runs nothing")
        self.function = function
        self.name = checks.name(options.get("name") or default_name(function), "a task's name")
        self.policy = policy = Policy(options)
        self.names = list(dict.fromkeys([self.name, *policy.aliases]))
        self.is_async = inspect.iscoroutinefunction(function)
        self.call = with_dependencies(function, self.is_async)
        self.signature = codec.signature(function, function.__name__, dependencies(function))
        self.result_label = f"{function.__name__}(): the result"
        for parameter in policy.parameters():
            if parameter not in self.signature.names:
                raise InvalidArgument(f"{function.__name__}() has no parameter {parameter!r}")
        # A thread cannot be stopped, so a timeout needs a process to kill.
        self.alone = policy.isolate or (policy.timeout is not None and not self.is_async)
        self.wrapped = bool(policy.middleware or policy.breaker or policy.timeout)
        self.limited = bool(policy.concurrency or policy.rate)
        self.guarded = self.limited or policy.expires is not None
        self.keep = None if policy.keep == KEEP else policy.keep
        self.noted = bool(
            self.limited
            or policy.unique
            or policy.debounce
            or policy.hidden
            or self.keep is not None
        )

    def renamed(self, key: str) -> list[str]:
        """A record's key, kind/task/digest, as it is spelt under each other name of this task."""
        if len(self.names) == 1:
            return []
        kind, digest = key.partition("/")[0], key.rpartition("/")[2]
        return [other for name in self.names if (other := f"{kind}/{name}/{digest}") != key]


def default_name(function: Callable[..., Any]) -> str:
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        # The worker imports the same file under its real name.
        main = sys.modules[module]
        if spec := getattr(main, "__spec__", None):
            module = spec.name
        elif file := getattr(main, "__file__", None):
            module = importable_name(Path(file))[0]
    return f"{module}.{function.__qualname__}"


def importable_name(file: Path) -> tuple[str, Path]:
    """A source file's module name, and the folder from which that name imports it."""
    path = file.absolute().with_suffix("")
    root = path.parent
    while (root / "__init__.py").exists():
        root = root.parent
    return ".".join(path.relative_to(root).parts).removesuffix(".__init__"), root

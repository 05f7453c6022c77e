"""One app's tasks and features, and the way that changes to its jobs are committed."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from tarry._core.core import Core
from tarry._errors import ConfigError
from tarry._jobs.change import Change, commit
from tarry._jobs.definition import Definition
from tarry._jobs.feature import Feature
from tarry._jobs.policy import Middleware, TaskOptions
from tarry._jobs.shared_insert import SharedInsert
from tarry._jobs.timers import Timers

if TYPE_CHECKING:
    from tarry._jobs.calls import Call
    from tarry._jobs.job import Job

T = TypeVar("T")


class Dispatcher(Protocol):
    """A broker, as far as enqueueing needs to know it."""

    def accepts(self, call: "Call[Any]") -> bool: ...

    def send(self, call: "Call[Any]", job_id: str) -> "Job[Any]": ...

    async def asend(self, call: "Call[Any]", job_id: str) -> "Job[Any]": ...

    def backlog(self) -> dict[str, int]:
        """The number of messages that wait, by queue."""


class Engine:
    def __init__(self, core: Core, max_finished: int) -> None:
        self.core = core
        self.max_finished = max_finished
        self.tasks: dict[str, Definition] = {}  # by name and by alias
        self.features: list[Feature] = []
        self.middleware: list[Middleware] = []
        self.on_start: list[Callable[[], Any]] = []
        self.timers = Timers(core)
        self.shared_insert = SharedInsert(core)
        self.broker: Dispatcher | None = None
        self.ambient: Callable[[], object] | None = None  # a framework's open transaction, to join
        self.inline: Callable[[], object] | None = None  # runs jobs after each enqueue, in tests

    def define(self, function: Callable[..., Any], options: TaskOptions) -> Definition:
        task = Definition(function, options, self.core.codec)
        names = [task.name, *task.policy.aliases]
        for name in names:
            if name in self.tasks and not is_reloaded(self.tasks[name].function, function):
                raise ConfigError(f"two tasks are named {name!r}: give one another name=")
        self.tasks.update(dict.fromkeys(names, task))
        return task

    def change(
        self,
        decide: Callable[[Change], T],
        jobs: Iterable[str] = (),
        records: Iterable[str] = (),
        skip_locked: bool = False,
    ) -> T:
        result, change = commit(self.core.store, decide, jobs, records, skip_locked)
        if change.timers:
            self.timers.follow_up(change)
        return result


def is_reloaded(old: Callable[..., Any], new: Callable[..., Any]) -> bool:
    """The same definition compiled again, unlike a second function made by the same factory."""
    a, b = old.__code__, new.__code__
    same_place = (a.co_filename, a.co_firstlineno) == (b.co_filename, b.co_firstlineno)
    return old is new or (same_place and a is not b)

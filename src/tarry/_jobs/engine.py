"""One app's tasks and features, and the way that changes to its jobs are committed."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from tarry._core.core import Core
from tarry._errors import ConfigError
from tarry._jobs.change import Change, commit
from tarry._jobs.definition import Definition
from tarry._jobs.feature import Feature
from tarry._jobs.policy import Middleware, TaskOptions
from tarry._jobs.shared_insert import SharedInsert
from tarry._jobs.splitting import Applied, split_around_locks
from tarry._jobs.timers import Timers

if TYPE_CHECKING:
    from tarry._jobs.calls import Call
    from tarry._jobs.job import Job

T = TypeVar("T")
Item = TypeVar("Item")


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
        self.missing_in_children: set[str] = set()  # children import newer code after a deploy
        self.repairs = 0  # made by this process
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
        for name in task.names:
            if name in self.tasks and not is_reloaded(self.tasks[name].function, function):
                raise ConfigError(f"two tasks are named {name!r}: give one another name=")
        self.tasks.update(dict.fromkeys(task.names, task))
        return task

    def change(
        self,
        decide: Callable[[Change], T],
        jobs: Iterable[str] = (),
        records: Iterable[str] = (),
        skip_locked: bool = False,
        wait: bool = True,
    ) -> T:
        """Commit one change, as `commit` describes, and then do its follow-up work."""
        result, change = commit(self.core.store, decide, jobs, records, skip_locked, wait)
        if change.timers:
            self.timers.follow_up(change)
        return result

    def change_each(
        self,
        items: Sequence[Item],
        decide: Callable[[Change, Sequence[Item]], T],
        jobs: Callable[[Item], Iterable[str]] = lambda _: (),
        records: Callable[[Item], Iterable[str]] = lambda _: (),
    ) -> Applied[Item, T]:
        """Apply `decide` to the items, in one change if nothing is locked.

        It never waits for a caller's open transaction. The items that need something locked are
        left out and returned. `jobs` and `records` name what each item reads.
        """

        def apply(part: Sequence[Item]) -> T:
            return self.change(
                lambda change: decide(change, part),
                [job_id for item in part for job_id in jobs(item)],
                [key for item in part for key in records(item)],
                wait=False,
            )

        return split_around_locks(items, apply)

    def runnable(self, name: str) -> Definition | None:
        """The task of this name, if this worker can run it."""
        return None if name in self.missing_in_children else self.tasks.get(name)


def is_reloaded(old: Callable[..., Any], new: Callable[..., Any]) -> bool:
    """The same definition compiled again, unlike a second function made by the same factory."""
    a, b = old.__code__, new.__code__
    same_place = (a.co_filename, a.co_firstlineno) == (b.co_filename, b.co_firstlineno)
    return old is new or (same_place and a is not b)

"""Carrying out the operations of a run's steps, and deciding when the run is suspended.

Each operation is written once, as a generator that yields what it needs done. `drive` does those
things for sync code, and `adrive` for async code.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from tarry._errors import SoftTimeout, StoreUnavailable
from tarry._guards.rules import leaves
from tarry._jobs.api.run_state import RunState
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.features.workflows.storage import DirectLink
from tarry._jobs.model.control import Abort, Suspended
from tarry._jobs.model.requests import (
    Answer,
    CheckWait,
    Read,
    ReadChildren,
    Request,
    SaveStep,
    Write,
)
from tarry._jobs.model.steps import Wait

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class BeforeWait(NamedTuple):
    """A write that cannot be refused, and begins a wait. It may be made with the suspension.

    That saves a transaction, and the run holds no slot for it.
    """

    request: Write
    wait: Wait


# A request gets its answer, a function is called off the event loop, and a wait gets nothing.
# After a wait the operation must look again, because the wait may not be over.
Operation = Generator[Request | Callable[[], Any] | Wait | BeforeWait, Any, T]

_QUIET_FOR = 0.005  # how long other tasks get to reach their next step, before a suspension
_QUIET_TURNS = 20  # of the event loop, in case it was held up for that whole time
_OUTAGE_PAUSE = _SETTLE_AT_MOST = 1.0
_FIRST_POLL, _SLOWEST_POLL = 0.05, 1.0  # of a wait, while a step keeps the job running


class Suspension:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self.link = run._link or DirectLink(run._engine, run._job)
        self.waits: list[Wait] | None = None  # set once the run is being suspended
        self.writes: list[Write] = []  # to be made with the suspension
        self._running: dict[int, int] = {}  # the steps that run, and their threads
        self._undoable: set[int] = set()  # those of them with an undo
        self._offloaded = 0
        self._settling: asyncio.Future[None] | None = None
        self.is_workflow = run._metadata.of(WorkflowMetadata).is_marked  # it does more than steps
        self._is_resumed = self.is_workflow
        self._outages = 0
        self._busy = self._begun = 0  # async operations that are not blocked, and all so far
        self._blocked: dict[int, tuple[Wait, asyncio.Future[None]]] = {}
        self._root_waits = False  # in one of `_blocked` itself, and not for another task
        self._watcher: asyncio.Task[None] | None = None
        self._cancelled_root = self._has_ended = False

    def drive(self, operation: Operation[T]) -> T:
        answer = None
        while True:
            try:
                need = operation.send(answer)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            if isinstance(need, BeforeWait):
                self.writes, need = [need.request], need.wait
            if isinstance(need, Wait):
                self.check_may_suspend(f"step {need.name!r}")
                self.suspend([need])
            try:
                answer = need() if callable(need) else self.link.ask(need)
            except StoreUnavailable:
                on_its_thread = self._run._thread == threading.get_ident() and not self._run._root
                if on_its_thread and not self._running and self._waits_out_outage(need):
                    self.suspend([self._wait_for_store()])
                raise

    async def adrive(self, operation: Operation[T]) -> T:
        with self.busy():
            return await self._adrive(operation)

    async def finish(self, operation: Operation[T]) -> T:
        """Store how a step has ended, even if the job's function has ended meanwhile."""
        self._begun += 1
        return await self._adrive(operation)

    async def to_its_end(self, attempt: Coroutine[Any, Any, T]) -> T:
        """Await a step that has an undo. A cancellation waits for it, unless time has run out."""
        import asyncio

        task, cancellation = asyncio.ensure_future(attempt), None
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
                if isinstance(error, SoftTimeout) or self._run._must_stop():
                    task.cancel()
        if cancellation:
            _ = task.cancelled() or task.exception()  # or asyncio would log it as never retrieved
            raise cancellation
        return task.result()

    async def _adrive(self, operation: Operation[T]) -> T:
        answer: Any = None
        while True:
            try:
                need = operation.send(answer)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            if isinstance(need, BeforeWait):
                if await self._is_alone():
                    self.writes = [need.request]
                    self.suspend([need.wait])
                answer = await self._aask(need.request)
            elif isinstance(need, Wait):
                await self._block(need)
                answer = None
            elif callable(need):
                self._offloaded += 1
                try:
                    answer = await self._run._engine.core.offload(need)
                finally:
                    self._offloaded -= 1
            else:
                if self._is_resumed and isinstance(need, CheckWait | ReadChildren):
                    await self._after_finished_steps()
                answer = await self._aask(need)

    async def _after_finished_steps(self) -> None:
        """Let finished steps return before a wait can end.

        If the job raced two waits and cancelled the loser, it then does the same at each resume.
        """
        import asyncio

        async def settle() -> None:
            give_up_at = time.monotonic() + _SETTLE_AT_MOST
            await _let_other_tasks_begin()
            while self._offloaded and time.monotonic() < give_up_at:
                await asyncio.sleep(0.001)
                await _let_other_tasks_begin()
            await _let_other_tasks_begin()

        if self._settling is None or self._settling.done():
            self._settling = asyncio.ensure_future(settle())
        await asyncio.shield(self._settling)

    async def _aask(self, request: Request) -> Answer:
        while True:
            try:
                return await self.link.aask(request)
            except StoreUnavailable:
                if not self._waits_out_outage(request):
                    raise
            await self._block(self._wait_for_store())

    def _waits_out_outage(self, need: object) -> bool:
        """An outage must not fail a workflow. For a `SaveStep`, the supervisor sees to that."""
        if isinstance(need, Read):
            return self.is_workflow
        return isinstance(need, Write) and not isinstance(need, SaveStep)

    def _wait_for_store(self) -> Wait:
        self._outages += 1
        return Wait(-self._outages, "", "sleep", delay=_OUTAGE_PAUSE)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        if self.waits is not None or self._has_ended:
            self._unwind_task()
        self._busy, self._begun = self._busy + 1, self._begun + 1
        try:
            yield
        finally:
            self._busy, self._begun = self._busy - 1, self._begun + 1

    def check_not_suspended(self) -> None:
        """So that no step runs in a `finally`, or after a handler that swallowed the suspension."""
        if self.waits is not None:
            raise Suspended

    def check_may_suspend(self, what: str) -> None:
        """For sync code."""
        self.check_thread(what)
        if self._run._root:
            raise Abort(f"{what} would block an async job: use its async form, with an a in front")

    def check_thread(self, what: str) -> None:
        """Only the job's own thread can unwind the job's function."""
        if self._run._thread != threading.get_ident():
            raise Abort(
                f"{what} was called on another thread. Only the thread that runs the job's "
                "function can suspend it"
            )

    def suspend(self, waits: list[Wait]) -> NoReturn:
        if self._run._root and self._run._thread == threading.get_ident():
            self._suspend_tasks(waits)
            self._unwind_task()
        # Steps on other threads would be lost.
        while set(self._running.copy().values()) - {threading.get_ident()}:
            time.sleep(_QUIET_FOR)
        self.waits = waits
        raise Suspended

    async def _is_alone(self) -> bool:
        """Whether the job's own task makes the only operation, so nothing else can go on."""
        import asyncio

        if asyncio.current_task() is not self._run._root:
            return False
        await _let_other_tasks_begin()
        if self.waits is not None:
            self._unwind_task()
        return self._busy == 1 and not (self._blocked or self._running)

    async def _block(self, wait: Wait) -> None:
        import asyncio

        loop, root = asyncio.get_running_loop(), self._run._root
        if root and root.get_loop() is not loop:
            raise Abort(f"step {wait.name!r} waits on another thread, which cannot suspend the job")
        is_root = asyncio.current_task() is root
        if await self._is_alone():
            self.suspend([wait])
        future: asyncio.Future[None] = loop.create_future()
        self._blocked[wait.number] = wait, future
        if self._watcher is None or self._watcher.done():
            self._watcher = loop.create_task(self._watch())
        self._busy -= 1
        self._root_waits |= is_root
        try:
            await future
        finally:
            self._busy += 1
            self._root_waits &= not is_root
            del self._blocked[wait.number]
        if self.waits is not None:
            self._unwind_task()

    async def _watch(self) -> None:
        """Suspend the run once nothing but waits is left. Until then, have the waits look again."""
        import asyncio

        pause, polled_at = _FIRST_POLL, time.monotonic()
        while self._blocked and self.waits is None:
            begun = self._begun
            await asyncio.sleep(_FIRST_POLL if self._running else _QUIET_FOR)
            if self._running and time.monotonic() >= polled_at + pause:
                pause, polled_at = min(pause * 1.5, _SLOWEST_POLL), time.monotonic()
                self._wake_blocked()
            elif not (self._busy or self._running):
                await _let_other_tasks_begin()
                waits = [wait for wait, future in self._blocked.values() if not future.done()]
                if waits and len(waits) == len(self._blocked) and begun == self._begun:
                    self._suspend_tasks(waits)

    def _suspend_tasks(self, waits: list[Wait]) -> None:
        """Only a cancellation reliably passes through `gather`, a `TaskGroup` and the like."""
        import asyncio

        self.waits, root = waits, self._run._root
        if root and not self._root_waits and root is not asyncio.current_task():
            self._cancelled_root = root.cancel()
        self._wake_blocked()

    def _wake_blocked(self) -> None:
        for _, future in self._blocked.values():
            if not future.done():
                future.set_result(None)

    def _unwind_task(self) -> NoReturn:
        import asyncio

        root = self._run._root
        raise Suspended if root in (None, asyncio.current_task()) else asyncio.CancelledError

    def step_began(self, number: int, has_undo: bool) -> None:
        self._running[number] = threading.get_ident()
        if has_undo:
            self._undoable.add(number)

    def step_ended(self, number: int) -> None:
        del self._running[number]
        self._undoable.discard(number)
        self._begun += 1

    async def end(self, error: BaseException | None) -> None:
        """The function of an async job has ended, but tasks that it started may not have."""
        import asyncio

        root, self._has_ended = self._run._root, True
        if root and self._cancelled_root:
            root.uncancel()
        for _, future in self._blocked.values():
            future.cancel()
        for helper in filter(None, [self._watcher, self._settling]):
            helper.cancel()
        while (error or self.waits is not None) and self._undoable and not self._run._must_stop():
            await asyncio.sleep(_QUIET_FOR)  # so that these steps get their undos
        if self.is_suspension(error):
            raise Suspended from None

    def is_suspension(self, error: BaseException | None) -> bool:
        """Whether the job's code ended because it is suspended, and for no other reason."""
        import asyncio

        kinds = (Suspended, asyncio.CancelledError)
        unwound = error is None or all(isinstance(leaf, kinds) for leaf in leaves(error))
        return self.waits is not None and unwound


async def _let_other_tasks_begin() -> None:
    import asyncio

    for _ in range(_QUIET_TURNS):
        await asyncio.sleep(0)

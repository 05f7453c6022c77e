"""A child as the supervisor holds it, and the kind that is only threads in this process."""

import asyncio
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from tarry._core.monotonic import MonotonicClock
from tarry._jobs.model.requests import SaveStep
from tarry._jobs.runtime.outcome import RunKey
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Claimed, State
from tarry._worker.child.runner import Runner
from tarry._worker.protocol import Command, Event
from tarry._worker.supervisor.prefetch import Claim

TO_EXIT = 5.0  # for the on_stop hooks

OnEvent = Callable[["Child", Event], None]
OnExit = Callable[["Child", str], None]


class Role(Enum):
    SHARED = auto()
    ISOLATED = auto()  # runs one job at a time
    SUSPECTS = auto()  # runs a group of jobs that were in a child when it crashed


class Deadline(NamedTuple):
    """When to kill a child because of one job."""

    at: float
    timeout: float | None  # the job's timeout, or None if the job was asked to stop
    spares_steps: bool = False  # it waits for the steps that have an undo
    replaces: "Deadline | None" = None


class Child(ABC):
    killable = True

    def __init__(self, role: Role, slots: int, clock: MonotonicClock) -> None:
        self.role, self._clock = role, clock
        self.slots = slots  # how many of its jobs may run at once
        self.job_seconds = math.inf  # how long its jobs usually take, if more may be sent ahead
        self.crash_group = 0  # of the suspects that it holds, if it holds any
        self.jobs: dict[RunKey, tuple[Claimed, Claim]] = {}  # in the order of sending
        self.deadlines: dict[RunKey, Deadline] = {}
        self.started: RunKey | None = None  # the latest job that it reported as started
        self.undoable_steps: set[tuple[RunKey, int]] = set()  # those that run, if it is isolated
        self.step_ended_at = -math.inf  # the latest of them
        self.memory_limit = 0  # in bytes; 0 for none
        self.ready = False
        self.retiring = False  # gets no more jobs
        self.killed_at: float | None = None
        self.ready_at = self.used_at = self.check_memory_at = 0.0

    @property
    def used_slots(self) -> int:
        return min(len(self.jobs), self.slots)

    def on_step(self, step: SaveStep) -> None:
        key = (step.id, step.token), step.number
        if step.entry.state is State.RUNNING and step.entry.undo and self.role is Role.ISOLATED:
            self.undoable_steps = self.undoable_steps | {key}
        elif key in self.undoable_steps:
            self.step_ended_at = self._clock.now()
            self.undoable_steps = self.undoable_steps - {key}

    @abstractmethod
    def send(self, command: Command) -> None:
        """Never waits for the child."""

    @abstractmethod
    def kill(self) -> None:
        """`on_exit` is called once it has ended."""

    def revoke(self) -> int:
        """Keep an isolated child from starting more jobs. Return how many had not started."""
        return 0

    def stop(self) -> None:
        """End an idle child, letting it clean up."""
        self.kill()

    def check(self) -> None:  # noqa: B027
        """Notice a death that the socket did not show."""

    def memory(self) -> int:
        return 0


Spawn = Callable[[Role, int, OnEvent, OnExit], Child]  # the int is its number of slots


class ChildThreads(Child):
    """Cannot be killed, so it has neither isolation nor hard timeouts."""

    killable = False

    def __init__(
        self,
        engine: Engine,
        loop: asyncio.AbstractEventLoop | None,
        role: Role,
        slots: int,
        on_event: OnEvent,
        on_exit: OnExit,
    ) -> None:
        super().__init__(role, slots, engine.clock)
        self._on_exit = on_exit
        self._runner = Runner(engine, slots, lambda event: on_event(self, event), loop)
        self._runner.start()

    def send(self, command: Command) -> None:
        self._runner.handle_command(command)

    def kill(self) -> None:
        if self.killed_at is None:
            self.retiring, self.killed_at = True, self._clock.now()
            self._runner.interrupt_all()
            # On another thread, because the caller holds the pool's lock, which reports need.
            threading.Thread(target=self._exit, name="tarry stop", daemon=True).start()

    def _exit(self) -> None:
        hooks = threading.Thread(target=self._runner.run_stop_hooks, daemon=True)
        hooks.start()
        hooks.join(TO_EXIT)
        self._runner.close()
        self._on_exit(self, "was stopped")

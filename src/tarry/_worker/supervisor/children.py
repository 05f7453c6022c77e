"""A child as the supervisor holds it: a process of its own, or threads in this one."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum, auto
from queue import SimpleQueue
from typing import NamedTuple

from tarry._core.monotonic import MonotonicClock
from tarry._jobs.runtime.outcome import RunKey
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Claimed
from tarry._worker import protocol
from tarry._worker.child.runner import Runner
from tarry._worker.platform.posix import GroupKiller, kill_group, kill_tree
from tarry._worker.protocol import Command, Event
from tarry._worker.supervisor.prefetch import Claim

_TO_EXIT = 5.0  # for the on_stop hooks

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


class Child(ABC):
    killable = True

    def __init__(self, role: Role, clock: MonotonicClock) -> None:
        self.role, self._clock = role, clock
        self.crash_group = 0  # of the suspects that it holds, if it holds any
        self.jobs: dict[RunKey, tuple[Claimed, Claim]] = {}
        self.deadlines: dict[RunKey, Deadline] = {}
        self.started: RunKey | None = None  # the latest job that it reported as started
        self.memory_limit = 0  # in bytes; 0 for none
        self.ready = False
        self.retiring = False  # gets no more jobs
        self.killed_at: float | None = None
        self.used_at = self.check_memory_at = 0.0

    @abstractmethod
    def send(self, command: Command) -> None:
        """Never waits for the child."""

    @abstractmethod
    def kill(self) -> None:
        """`on_exit` is called once it has ended."""

    def stop(self) -> None:
        """End an idle child, letting it clean up."""
        self.kill()

    def check(self) -> None:  # noqa: B027
        """Notice a death that the socket did not show."""

    def memory(self) -> int:
        return 0


Spawn = Callable[[Role, int, OnEvent, OnExit], Child]  # the int is its number of slots


class ChildProcess(Child):
    def __init__(
        self,
        argv: Sequence[str],
        killer: GroupKiller,
        clock: MonotonicClock,
        role: Role,
        slots: int,
        on_event: OnEvent,
        on_exit: OnExit,
    ) -> None:
        super().__init__(role, clock)
        self._killer, self._on_event, self._on_exit = killer, on_event, on_exit
        self._stopped_at: float | None = None
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*argv, str(theirs.fileno()), str(slots)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        killer.watch(self._process.pid)
        self._writer = threading.Thread(target=self._write, name="tarry commands", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="tarry events", daemon=True).start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while command := self._commands.get():
                protocol.send(self._socket, command)
            self._socket.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        try:
            for event in protocol.receive(self._socket, Event):
                self._on_event(self, event)
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)  # the socket closes a moment before an exit is complete
            kill_group(self._process.pid)
            status = self._process.wait()
            self._killer.forget(self._process.pid)
            self._commands.put(None)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._writer.join()
            self._socket.close()
            self._on_exit(self, _describe(status))

    def kill(self) -> None:
        self.retiring, self.killed_at = True, self.killed_at or self._clock.now()
        if self._process.poll() is None:
            kill_tree(self._process.pid)
            kill_group(self._process.pid)

    def stop(self) -> None:
        if self._stopped_at is None:
            self.retiring, self._stopped_at = True, self._clock.now()
            self._commands.put(None)
        elif self._clock.now() - self._stopped_at > _TO_EXIT:
            self.kill()

    def check(self) -> None:
        # A process that a job forked keeps the socket open after the child has died.
        if self._process.poll() is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def memory(self) -> int:
        import psutil

        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.Error:
            return 0


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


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
        super().__init__(role, engine.clock)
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
        hooks.join(_TO_EXIT)
        self._runner.close()
        self._on_exit(self, "was stopped")

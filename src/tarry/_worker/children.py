"""A child as the supervisor holds it: a process of its own, or threads in this one."""

import contextlib
import signal
import socket
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum, auto
from queue import SimpleQueue
from time import monotonic
from typing import NamedTuple

from tarry._jobs.engine import Engine
from tarry._jobs.outcomes import RunKey
from tarry._stores.contract import Claimed
from tarry._worker import messages
from tarry._worker.killing import Reaper, kill_group, kill_tree
from tarry._worker.messages import News, Order
from tarry._worker.pacing import Claim
from tarry._worker.runner import Runner

_TO_EXIT = 3.0

Hear = Callable[["Child", News], None]
Gone = Callable[["Child", str], None]


class Role(Enum):
    SHARED = auto()
    ISOLATED = auto()  # runs one job at a time
    SUSPECTS = auto()  # runs a group of jobs that were in a child when it crashed


class Deadline(NamedTuple):
    """When to kill a child because of one job."""

    at: float
    timeout: float | None  # the job's timeout, or None if the job was asked to stop


class Child(ABC):
    def __init__(self, role: Role) -> None:
        self.role = role
        self.crash_group = 0  # of the suspects that it holds, if it holds any
        self.jobs: dict[RunKey, tuple[Claimed, Claim]] = {}
        self.deadlines: dict[RunKey, Deadline] = {}
        self.ready = False
        self.retiring = False  # gets no more jobs
        self.killed_at: float | None = None
        self.used_at = self.weigh_at = 0.0

    @abstractmethod
    def send(self, order: Order) -> None:
        """Never waits for the child."""

    @abstractmethod
    def kill(self) -> None:
        """`gone` is called once it has ended."""

    def dismiss(self) -> None:
        """End an idle child, letting it clean up."""
        self.kill()

    def check(self) -> None:  # noqa: B027
        """Notice a death that the link did not show."""

    def memory(self) -> int:
        return 0


class ChildProcess(Child):
    def __init__(
        self,
        command: Sequence[str],
        reaper: Reaper,
        role: Role,
        slots: int,
        hear: Hear,
        gone: Gone,
    ) -> None:
        super().__init__(role)
        self._reaper, self._hear, self._gone = reaper, hear, gone
        self._dismissed_at: float | None = None
        self._orders: SimpleQueue[Order | None] = SimpleQueue()
        self._link, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(slots)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        reaper.watch(self._process.pid)
        self._writer = threading.Thread(target=self._write, name="tarry orders", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="tarry news", daemon=True).start()

    def send(self, order: Order) -> None:
        self._orders.put(order)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while order := self._orders.get():
                messages.send(self._link, order)
            self._link.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        try:
            for news in messages.receive(self._link, News):
                self._hear(self, news)
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)  # the link closes a moment before an exit is complete
            kill_group(self._process.pid)
            status = self._process.wait()
            self._reaper.forget(self._process.pid)
            self._orders.put(None)
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)
            self._writer.join()
            self._link.close()
            self._gone(self, _describe(status))

    def kill(self) -> None:
        self.retiring, self.killed_at = True, self.killed_at or monotonic()
        if self._process.poll() is None:
            kill_tree(self._process.pid)
            kill_group(self._process.pid)

    def dismiss(self) -> None:
        if self._dismissed_at is None:
            self.retiring, self._dismissed_at = True, monotonic()
            self._orders.put(None)
        elif monotonic() - self._dismissed_at > _TO_EXIT:
            self.kill()

    def check(self) -> None:
        # A process that a job forked keeps the link open after the child has died.
        if self._process.poll() is not None:
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_RD)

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

    def __init__(self, engine: Engine, role: Role, slots: int, hear: Hear, gone: Gone) -> None:
        super().__init__(role)
        self._gone = gone
        self._runner = Runner(engine, slots, lambda news: hear(self, news))
        self._runner.start()

    def send(self, order: Order) -> None:
        self._runner.obey(order)

    def kill(self) -> None:
        if self.killed_at is None:
            self.retiring, self.killed_at = True, monotonic()
            self._gone(self, "was stopped")
            self._runner.close()

"""A child that is a process: starting it, talking to it, and ending it."""

import contextlib
import logging
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING

from tarry._core.monotonic import MonotonicClock
from tarry._worker import protocol
from tarry._worker.platform.fork_server import ForkServer, Process, spawn
from tarry._worker.platform.permits import PermitIssuer
from tarry._worker.platform.posix import GroupKiller, kill_group, kill_tree
from tarry._worker.protocol import Command, Event, Start
from tarry._worker.supervisor.children import TO_EXIT, Child, OnEvent, OnExit, Role

if TYPE_CHECKING:
    import psutil

log = logging.getLogger("tarry")

# While jobs wait in an isolated child, its events are read in batches. Until then they are in the
# socket, which keeps them if the child dies.
_READ_EVERY = 0.004
_EVENTS_BUFFER = 1 << 20


class Launcher:
    """Starts the processes of one worker. Its helper processes start on first use."""

    def __init__(self, command: Sequence[str], clock: MonotonicClock) -> None:
        self._command, self.clock = command, clock
        self.killer = GroupKiller()
        self.fork_server = ForkServer(command)
        self.error: str | None = None  # why the latest start failed, if it did

    def start(self, role: Role, fds: Sequence[int], slots: int) -> Process:
        # Only isolated children come and go often enough to be worth the server's own memory.
        if role is Role.ISOLATED:
            process = self.fork_server.start(fds, str(slots))
        else:
            process = spawn(self._command, fds, str(slots))
        self.killer.watch(process.pid)
        self.error = None
        return process

    def check(self) -> None:
        self.killer.check()
        self.fork_server.reap()


class ChildProcess(Child):
    """The process is started on another thread, because that may wait for the fork server."""

    def __init__(
        self, launcher: Launcher, role: Role, slots: int, on_event: OnEvent, on_exit: OnExit
    ) -> None:
        super().__init__(role, slots, launcher.clock)
        self._launcher, self._on_event, self._on_exit = launcher, on_event, on_exit
        self._stopped_at: float | None = None
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._process: Process | None = None
        self._permits: PermitIssuer | None = None
        self._measured: psutil.Process | None = None
        threading.Thread(target=self._run, name="tarry events", daemon=True).start()

    def _run(self) -> None:
        how = "was stopped"
        try:
            if process := self._start():
                how = _describe(self._serve(process))
        finally:
            self._on_exit(self, how)
            if self._permits:  # last, because the pool uses them until it knows of the exit
                self._permits.close()

    def _start(self) -> Process | None:
        """Keep trying, because the host may lack memory or processes only for a moment."""
        while self.killed_at is None and self._process is None:
            try:
                self._launch()
            except OSError as error:
                if self.killed_at is None:
                    log.warning("Could not start a child process: %s", error)
                    self._launcher.error = f"cannot start a child process: {error}"
                    self._clock.sleep(0.5)
        if self.killed_at is not None:  # perhaps while there was no process to kill
            self.kill()
        return self._process

    def _launch(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(self._socket)
            fds, permits = [theirs.fileno()], None
            if self.role is Role.ISOLATED:
                permits = on_error.enter_context(contextlib.closing(PermitIssuer()))
                fds.append(permits.fd)
                with contextlib.suppress(OSError):  # with less, the child only waits more often
                    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _EVENTS_BUFFER)
            self._process = self._launcher.start(self.role, fds, self.slots)
            self._permits = permits
            on_error.pop_all()

    def _serve(self, process: Process) -> int:
        """Pass on its events until it ends, and return its exit status."""
        writer = threading.Thread(target=self._write, name="tarry commands", daemon=True)
        try:
            writer.start()
            self._read()
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)  # the socket closes a moment before an exit is complete
            kill_group(process.pid)
            status = process.wait()
            self._launcher.killer.forget(process.pid)
            self._commands.put(None)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            if writer.is_alive():
                writer.join()
            self._socket.close()
        return status

    def _read(self) -> None:
        for events in protocol.receive_batches(self._socket, Event):
            for event in protocol.merge(events):
                self._on_event(self, event)
            if self._permits and (waiting := len(self.jobs) - 1) > 0:
                self._clock.sleep(min(waiting * self.job_seconds, _READ_EVERY))

    def send(self, command: Command) -> None:
        if self._permits and isinstance(command, Start):
            self._permits.issue(len(command.jobs))
        self._commands.put(command)

    def revoke(self) -> int:
        return self._permits.revoke() if self._permits else 0

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while command := self._commands.get():
                protocol.send(self._socket, command)
            self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self.retiring, self.killed_at = True, self.killed_at or self._clock.now()
        if self._process and self._process.poll() is None:
            kill_tree(self._process.pid)
            kill_group(self._process.pid)

    def stop(self) -> None:
        if self._stopped_at is None:
            self.retiring, self._stopped_at = True, self._clock.now()
            self._commands.put(None)
        elif self._clock.now() - self._stopped_at > TO_EXIT:
            self.kill()

    def check(self) -> None:
        # A process that a job forked keeps the socket open after the child has died.
        if self._process and self._process.poll() is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def memory(self) -> int:
        import psutil

        try:
            if self._process and not self._measured:
                self._measured = psutil.Process(self._process.pid)
            return self._measured.memory_info().rss if self._measured else 0
        except psutil.Error:
            return 0


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"

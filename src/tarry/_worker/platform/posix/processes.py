"""Starting each process as the leader of a new session, whose group can be killed as one."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import termios
from collections.abc import Sequence

from tarry._worker.platform.descendants import kill_tree
from tarry._worker.platform.interface import ChildTree, ProcessStarter, ProcessTree, WorkerTree
from tarry._worker.platform.permits import PermitIssuer
from tarry._worker.platform.posix.fork_server import ForkServer, Process, spawn
from tarry._worker.platform.posix.groups import GroupKiller, kill_group

_EVENTS_BUFFER = 1 << 20  # it keeps a child's events until they are read, even if the child dies


def read_ready(fd: int, most: int) -> bytes:
    try:
        return os.read(fd, most)
    except BlockingIOError:
        return b""


class _PosixPermits(PermitIssuer):
    def __init__(self) -> None:
        self.fd, self._write_end = os.pipe()
        os.set_blocking(self.fd, False)

    def _read(self, most: int) -> bytes:
        return read_ready(self.fd, most)

    def _write(self, data: bytes) -> None:
        os.write(self._write_end, data)

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._write_end)


class _ProcessGroup(ProcessTree):
    def __init__(self, process: Process, killer: GroupKiller) -> None:
        self._process, self._killer, self.pid = process, killer, process.pid
        killer.watch(self.pid)

    def poll(self) -> int | None:
        return self._process.poll()

    def kill(self) -> None:
        if self.poll() is None:
            kill_tree(self.pid)
            kill_group(self.pid)

    def close(self) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)  # a socket closes a moment before an exit is complete
        kill_group(self.pid)
        status = self._process.wait()
        self._killer.forget(self.pid)
        return status


class _PosixWorker(_ProcessGroup, WorkerTree):
    def request_stop(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)


class _PosixChild(_ProcessGroup, ChildTree):
    stream: socket.socket

    def __init__(
        self,
        process: Process,
        killer: GroupKiller,
        stream: socket.socket,
        permits: PermitIssuer | None,
    ) -> None:
        super().__init__(process, killer)
        self.stream, self.permits = stream, permits

    def end_sending(self) -> None:
        self.stream.shutdown(socket.SHUT_WR)

    def end_receiving(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # it has just been closed
            # macOS discards the unread bytes, which may be the outcomes of finished jobs.
            if not any(fcntl.ioctl(self.stream, termios.FIONREAD, bytes(4))):
                self.stream.shutdown(socket.SHUT_RD)

    def close(self) -> int:
        status = super().close()
        with contextlib.suppress(OSError):  # a send may wait for a program that holds the socket
            self.end_sending()
        return status

    def close_stream(self) -> None:
        self.stream.close()


class PosixStarter(ProcessStarter):
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._killer = GroupKiller()
        self._fork_server = ForkServer(command)

    def start_child(self, slots: int, isolated: bool) -> ChildTree:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            permits = None
            # Only isolated children come and go often enough to be worth the server's own memory.
            if isolated:
                permits = on_error.enter_context(contextlib.closing(_PosixPermits()))
                with contextlib.suppress(OSError):  # with less, the child only waits more often
                    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _EVENTS_BUFFER)
                process = self._fork_server.start([theirs.fileno(), permits.fd], str(slots))
            else:
                process = spawn(self._command, [theirs.fileno()], str(slots))
            child = _PosixChild(process, self._killer, ours, permits)
            on_error.pop_all()
        return child

    def start_worker(self) -> WorkerTree:
        return _PosixWorker(subprocess.Popen(self._command, start_new_session=True), self._killer)

    def check(self) -> None:
        self._killer.check()
        self._fork_server.reap()

    def stop_starting(self) -> None:
        self._fork_server.close()

    def close(self) -> None:
        self._killer.close()

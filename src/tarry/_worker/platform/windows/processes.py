"""Starting each process in a Job Object of its own, with pipes to it.

A process can be put into a Job Object only after it has started. So it does nothing until it has
read one byte from its first pipe. If its parent has died before sending that, it exits.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Sequence

assert sys.platform == "win32"

import msvcrt

from tarry import _win32
from tarry._worker.platform.interface import ChildTree, ProcessStarter, ProcessTree, WorkerTree
from tarry._worker.platform.permits import PermitIssuer

STOP_PIPE = "_TARRY_STOP_PIPE"  # an environment variable
KILLED = 0xE0000009  # an exit status from the range that Windows leaves to applications

_BUFFER = 1 << 16
_EVENTS_BUFFER = 1 << 20  # it keeps a child's events until they are read, even if the child dies


def inherit(handles: str) -> list[int]:
    """In the new process: return its pipes, once it is in its Job Object."""
    fds = [_win32.open_handle(int(handle)) for handle in handles.split(",")]
    for fd in fds:
        os.set_inheritable(fd, False)
    if not os.read(fds[0], 1):
        os._exit(1)
    return fds


class PipePair:
    """Two pipes, because a read that waits would block writes on the same handle."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = reading, writing

    def recv(self, most: int) -> bytes:
        return os.read(self._reading, most)

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._writing, rest) :]

    def close_writing(self) -> None:
        fd, self._writing = self._writing, -1
        if fd >= 0:
            os.close(fd)

    def close(self) -> None:
        self.close_writing()
        os.close(self._reading)


class _WindowsPermits(PermitIssuer):
    def __init__(self) -> None:
        self.fd, self._write_end = _win32.create_pipe(_BUFFER)
        _win32.stop_waiting(self.fd)

    def _read(self, most: int) -> bytes:
        return _win32.read_ready(self.fd, most)

    def _write(self, data: bytes) -> None:
        os.write(self._write_end, data)

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._write_end)


def _listed(fds: Sequence[int]) -> str:
    return ",".join(str(msvcrt.get_osfhandle(fd)) for fd in fds)


def _spawn(
    arguments: Sequence[str], fds: Sequence[int], variables: dict[str, str]
) -> subprocess.Popen[bytes]:
    # A virtual environment's python.exe only starts the real one. Without it, the process whose
    # memory is measured is the one that runs jobs. This is how `multiprocessing` leaves it out.
    program = getattr(sys, "_base_executable", sys.executable)
    if program != sys.executable:
        variables = {**variables, "__PYVENV_LAUNCHER__": sys.executable}
    handles = [msvcrt.get_osfhandle(fd) for fd in fds]
    try:
        for fd in fds:
            os.set_inheritable(fd, True)
        return subprocess.Popen(
            [program, *arguments],
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # it and its programs ignore Ctrl-C
        )
    finally:
        for fd in fds:
            os.set_inheritable(fd, False)


class _ContainedProcess(ProcessTree):
    def __init__(self, process: subprocess.Popen[bytes], first_pipe: int) -> None:
        self._process, self.pid = process, process.pid
        self._lock = threading.Lock()  # a closed handle's number is soon given to another object
        try:
            self._job: _win32.JobObject | None = _win32.JobObject(process.pid)
        except BaseException:
            process.kill()
            process.wait()
            raise
        os.write(first_pipe, b"\0")

    def poll(self) -> int | None:
        return self._process.poll()

    def kill(self) -> None:
        with self._lock:
            if self._job:
                self._job.terminate(KILLED)

    def close(self) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        with self._lock:
            if self._job:
                self._job.close()
                self._job = None
        return self._process.wait()


class _WindowsWorker(_ContainedProcess, WorkerTree):
    """Requests come through a pipe. A console event needs a console, and a service has none."""

    def __init__(self, process: subprocess.Popen[bytes], requests: int) -> None:
        super().__init__(process, requests)
        self._requests = requests

    def request_stop(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._requests, b"\0")

    def close(self) -> int:
        os.close(self._requests)
        return super().close()


class _WindowsChild(_ContainedProcess, ChildTree):
    stream: PipePair

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        events: int,
        commands: int,
        permits: PermitIssuer | None,
    ) -> None:
        super().__init__(process, commands)
        self.stream, self.permits = PipePair(events, commands), permits

    def end_sending(self) -> None:
        self.stream.close_writing()

    def end_receiving(self) -> None:
        self.kill()  # only a process in its Job Object can hold the pipe

    def close_stream(self) -> None:
        self.stream.close()


class WindowsStarter(ProcessStarter):
    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments

    def start_child(self, slots: int, isolated: bool) -> ChildTree:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            their_commands, commands = _pipe(_BUFFER, theirs, ours)
            events, their_events = _pipe(_EVENTS_BUFFER, ours, theirs)
            fds, permits = [their_commands, their_events], None
            if isolated:
                permits = ours.enter_context(contextlib.closing(_WindowsPermits()))
                fds.append(permits.fd)
            arguments = [*self._arguments, _listed(fds), str(slots)]
            process = _spawn(arguments, fds, {})
            child = _WindowsChild(process, events, commands, permits)
            ours.pop_all()
        return child

    def start_worker(self) -> WorkerTree:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            their_requests, requests = _pipe(_BUFFER, theirs, ours)
            variables = {STOP_PIPE: _listed([their_requests])}
            process = _spawn(self._arguments, [their_requests], variables)
            worker = _WindowsWorker(process, requests)
            ours.pop_all()
        return worker


def _pipe(size: int, reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
    """Return a new pipe, and give each end to the stack that closes it."""
    reading, writing = _win32.create_pipe(size)
    reader.callback(os.close, reading)
    writer.callback(os.close, writing)
    return reading, writing

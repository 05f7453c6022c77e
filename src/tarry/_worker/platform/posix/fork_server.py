"""Starting children as forks of a process that has imported tarry, so that they share its memory.

That process never imports the app. Forks of it would share the app's connections and random
state, lack its threads, and run code that has since changed on disk.

Each child is forked twice, and the supervisor adopts it. So it is the supervisor's own child, like
one that was spawned, and it does not depend on the server. Only Linux allows that.
"""

import contextlib
import gc
import importlib
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence

log = logging.getLogger("tarry")

FLAG = "fork-server"

_PR_SET_CHILD_SUBREAPER = 36
_TO_IMPORT, _TO_FORK = 30.0, 5.0
_MOST_FAILURES = 3
_UNOWNED_AFTER = 2.0


class Forked:
    """The part of `Popen` that the supervisor uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._lock = threading.Lock()
        self._status: int | None = None

    def poll(self) -> int | None:
        with self._lock:
            if self._status is None:
                try:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                except ChildProcessError:  # the app ignores SIGCHLD, so the status is lost
                    pid, status = self.pid, 0
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            return self._status

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(FLAG, timeout)
            time.sleep(0.002)
        return status


Process = Forked | subprocess.Popen[bytes]


def spawn(command: Sequence[str], fds: Sequence[int], argument: str) -> subprocess.Popen[bytes]:
    """Start `command` in a new session. Its last two arguments are `fds` and `argument`."""
    return subprocess.Popen(
        [*command, _listed(fds), argument],
        stdin=subprocess.DEVNULL,
        pass_fds=fds,
        start_new_session=True,
    )


def _listed(fds: Sequence[int]) -> str:
    return ",".join(map(str, fds))


class ForkServer:
    """The supervisor's side. The server starts on first use, and again if it has died."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        # gevent waits for every child of the process, which would take the exit statuses.
        self._usable = sys.platform == "linux" and "gevent" not in sys.modules
        self._failures = 0
        self._has_adopted = False
        self._zombie = 0, 0.0

    def start(self, fds: Sequence[int], argument: str) -> Process:
        """Like `spawn`. After an `OSError`, close `fds`, because a process may hold them."""
        with self._lock:
            try:
                if self._usable and (sock := self._connect()):
                    return self._fork(sock, fds, argument)
            except OSError as error:
                self._stop()
                self._failures += 1
                if self._failures >= _MOST_FAILURES:
                    self._give_up(str(error))
                raise
        return spawn(self._command, fds, argument)

    def _give_up(self, reason: str) -> None:
        self._usable = False
        self._stop()
        log.info("Isolated children will share no memory, because they are not forked: %s", reason)

    def _fork(self, sock: socket.socket, fds: Sequence[int], argument: str) -> Forked:
        with _adopting_orphans():
            self._has_adopted = True
            socket.send_fds(sock, [argument.encode()], fds)
            pid = int(_reply(sock))
            _reply(sock)  # the process between the server and the child has ended
        self._failures = 0
        return Forked(pid)

    def _connect(self) -> socket.socket | None:
        if self._server and self._server[0].poll() is None:
            return self._server[1]
        self._stop()
        sock, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(sock)
            self._server = spawn(self._command, [theirs.fileno()], FLAG), sock
            on_error.pop_all()
        sock.settimeout(_TO_IMPORT)
        if _reply(sock) != b"ready":
            self._give_up("a thread starts with Python itself, and a fork would lose it")
            return None
        sock.settimeout(_TO_FORK)
        return sock

    def _stop(self) -> None:
        if self._server:
            process, sock = self._server
            self._server = None
            process.kill()
            process.wait()
            sock.close()

    def reap(self) -> None:
        """Wait for any orphan of a job that this process adopted by chance, during a fork."""
        if sys.platform != "linux" or not self._has_adopted:
            return
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if server := self._server:
                server[0].poll()
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            pid, now = ended.si_pid if ended else 0, time.monotonic()
            if pid != self._zombie[0]:
                self._zombie = pid, now
            # The supervisor waits for its own children at once, and the app's share its session.
            elif pid and now - self._zombie[1] > _UNOWNED_AFTER and os.getsid(pid) != os.getsid(0):
                os.waitpid(pid, os.WNOHANG)

    def close(self) -> None:
        self._usable = False
        if server := self._server:
            server[0].kill()  # first, because a start that waits for it holds the lock
        with self._lock:
            self._stop()


def _reply(sock: socket.socket) -> bytes:
    if reply := sock.recv(64):
        return reply
    raise ConnectionError("the fork server has ended")


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    try:
        import ctypes
    except ImportError as error:
        raise OSError(error) from None

    def set_subreaper(value: int) -> None:
        arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *arguments):
            raise OSError(ctypes.get_errno(), "this process cannot adopt orphans")

    set_subreaper(1)
    try:
        yield
    finally:
        set_subreaper(0)


def serve(fd: int) -> tuple[str, str]:
    """The server's side. It returns only in each new child, with what `spawn` would have passed."""
    with socket.socket(fileno=fd) as sock:
        with contextlib.suppress(OSError):
            gc.freeze()  # or a collection in a child would copy the pages of all these objects
            sock.send(b"ready" if len(os.listdir("/proc/self/task")) == 1 else b"threads")
            while (request := socket.recv_fds(sock, 64, 8))[0]:
                argument, fds = request[:2]
                if not (between := os.fork()):
                    _fork_and_exit(sock)
                    return _listed(fds), argument.decode()
                for passed in fds:
                    os.close(passed)
                if os.waitpid(between, 0)[1]:
                    break
                sock.send(b"adopted")
        os._exit(0)


def _fork_and_exit(sock: socket.socket) -> None:
    try:
        if pid := os.fork():
            sock.send(b"%d" % pid)
            os._exit(0)
        os.setsid()
    except OSError:
        os._exit(1)
    importlib.invalidate_caches()

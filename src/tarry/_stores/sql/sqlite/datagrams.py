"""Notifications on Windows, which cannot put a pipe into a folder.

A listener receives UDP on the loopback address. Its entry is an empty file, whose name ends with a
random secret and the port. A datagram counts only if it starts with that secret.

The listener keeps its file open, and Windows does not delete an open file. So a publisher that can
delete one knows that its listener is gone.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterable

from tarry._forking import start_thread
from tarry._stores.sql.sqlite.listeners import FolderNotifier

_LOOPBACK = "127.0.0.1"

_Listener = tuple[bytes, int]  # the secret and the port


class DatagramNotifier(FolderNotifier[_Listener]):
    _sender: socket.socket | None = None

    def _connect(self, entry: os.DirEntry[str]) -> _Listener | None:
        try:
            os.unlink(entry)
        except PermissionError:
            secret, port = entry.name.split(".")[-2:]
            if port.isdecimal() and int(port) < 65536:
                return secret.encode(), int(port)
        except OSError:
            pass
        return None

    def _send(self, listener: _Listener, message: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._sender is None:
                self._sender = _bound_socket()
                self._sender.setblocking(False)
            self._sender.sendto(listener[0] + message, (_LOOPBACK, listener[1]))

    def _disconnect_all(self) -> None:
        super()._disconnect_all()
        if self._sender:
            self._sender.close()
            self._sender = None

    def _listen(
        self, path: str, deliver: Callable[[Iterable[bytes]], None], stopped: threading.Event
    ) -> Callable[[], None]:
        secret = path.rpartition(".")[2].encode()
        with contextlib.ExitStack() as on_error:
            sock = on_error.enter_context(_bound_socket())
            address = sock.getsockname()
            entry = open(f"{path}.{address[1]}", "xb")  # noqa: SIM115
            on_error.pop_all()

        def read() -> None:
            with sock:
                while not stopped.is_set():
                    # An oversized datagram raises an error, and is not one of ours.
                    with contextlib.suppress(OSError):
                        if (data := sock.recv(1024)).startswith(secret):
                            deliver([data.removeprefix(secret)])

        def remove() -> None:
            entry.close()
            with contextlib.suppress(OSError):
                os.unlink(entry.name)
            with contextlib.suppress(OSError), _bound_socket() as waker:
                waker.sendto(b"stop", address)

        if not start_thread("tarry-listen", read):
            remove()
            sock.close()
            return lambda: None
        return remove


def _bound_socket() -> socket.socket:
    """It is on the loopback address only, so the firewall has nothing to ask."""
    sock = socket.socket(type=socket.SOCK_DGRAM)
    try:
        sock.bind((_LOOPBACK, 0))
    except OSError:
        sock.close()
        raise
    return sock

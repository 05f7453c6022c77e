"""A proxy to a private server, which delays its replies and counts the traffic."""

import contextlib
import queue
import socket
import threading
import time
from urllib.parse import urlsplit

from tests.support.server import HOST


def _start(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def _received(sock):
    with contextlib.suppress(OSError):
        while data := sock.recv(1 << 18):
            yield data


def _hang_up(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class Link:
    """`delay` is in milliseconds. With None, or for SQLite, `url` leads straight to the store.

    A request is a round trip: all that a client sends on a connection until the server answers.
    """

    def __init__(self, url, delay=0):
        self.url, self.requests, self.bytes, self.most_connections = url, 0, 0, 0
        self._delay, self._target = delay, urlsplit(url).port
        self._answered = {}  # for each open connection, whether the server spoke last
        self._lock = threading.Lock()
        self._listener = socket.create_server((HOST, 0), backlog=256)

    def __enter__(self):
        if self._target and self._delay is not None:
            port = self._listener.getsockname()[1]
            self.url = self.url.replace(f"{HOST}:{self._target}", f"{HOST}:{port}")
            _start(self._accept)
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection((HOST, self._target))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._answered[client] = True
                self.most_connections = max(self.most_connections, len(self._answered))
                replies = queue.SimpleQueue()
                _start(self._send_requests, client, server)
                _start(self._hold_replies, server, replies)
                _start(self._send_replies, client, replies)

    def _send_requests(self, client, server):
        with contextlib.suppress(OSError):
            for data in _received(client):
                with self._lock:
                    self.requests += self._answered[client]
                    self.bytes += len(data)
                    self._answered[client] = False
                server.sendall(data)
        with self._lock:
            del self._answered[client]
        _hang_up(server)

    def _hold_replies(self, server, replies):
        for data in _received(server):
            replies.put((time.monotonic() + self._delay / 1000, data))
        replies.put(None)

    def _send_replies(self, client, replies):
        with contextlib.suppress(OSError):
            for due, data in iter(replies.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                with self._lock:
                    self.bytes += len(data)
                    if client in self._answered:
                        self._answered[client] = True
                client.sendall(data)
        _hang_up(client)

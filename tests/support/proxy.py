"""A loopback TCP proxy that fails on command."""

import contextlib
import socket
import threading

from tests.support.server import HOST


class Proxy:
    """Forwards to a private server's port.

    `cut()` closes every connection. `silence()` makes all connections, new ones too, swallow
    what they are sent. After `restore()` new connections work, while the silenced ones stay
    half-open, as they do when a firewall forgets them. `lose_reply(marker)` delivers the next
    request that contains `marker`, then cuts that connection instead of passing on the answer.
    """

    def __init__(self, port):
        self.target = port
        self.requests = 0
        self._silent = False
        self._marker = None
        self._links = set()
        self._listener = socket.create_server((HOST, 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def route(self, url):
        return url.replace(f"{HOST}:{self.target}", f"{HOST}:{self.port}")

    def cut(self):
        for link in list(self._links):
            link.close()

    def silence(self):
        self._silent = True
        for link in list(self._links):
            link.silent = True

    def restore(self):
        self._silent = False

    def lose_reply(self, marker):
        self._marker = marker

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            try:
                server = socket.create_connection((HOST, self.target))
            except OSError:
                client.close()
                continue
            link = _Link(client, server)
            self._links.add(link)
            link.silent = self._silent
            for ends in ((client, server), (server, client)):
                threading.Thread(target=self._pump, args=(link, *ends), daemon=True).start()

    def _pump(self, link, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source is link.client:
                    self.requests += 1
                    if self._marker is not None and self._marker in data:
                        self._marker, link.doomed = None, True
                elif link.doomed:
                    break
                if not link.silent:
                    sink.sendall(data)
        if source is link.client or not link.silent:
            link.close()
            self._links.discard(link)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()


class _Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.silent = self.doomed = False
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self):
        _close(self.client)
        _close(self.server)


def _close(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()

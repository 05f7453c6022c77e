"""A worker's /healthz and /metrics. It answers from memory, so it works while the store is down."""

import contextlib
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

from tarry._worker.supervisor.supervisor import Supervisor
from tarry.web import _metrics
from tarry.web._listening import is_loopback
from tarry.web._tokens import Tokens

_TEXT = "text/plain; charset=utf-8"


class ProbeServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, supervisor: Supervisor, token: str | None) -> None:
        self._supervisor = supervisor
        self._tokens = Tokens({token: "read"} if token else {})
        self._open = not token and is_loopback(listener)
        socketserver.BaseServer.__init__(self, listener.getsockname()[:2], _ProbeHandler)
        self.socket = listener

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, name="tarry probe", daemon=True).start()

    def answer(self, path: str, authorization: str) -> tuple[int, str, bytes]:
        if path == "/healthz":
            faults = self._supervisor.faults()
            return 503 if faults else 200, _TEXT, "\n".join([*(faults or ["ok"]), ""]).encode()
        if path != "/metrics":
            return 404, _TEXT, b"This is a tarry worker. It has /healthz and /metrics.\n"
        if not (self._open or self._tokens.user_of_header(authorization)):
            return (
                401,
                _TEXT,
                b"Give the worker a TARRY_READ_TOKEN, and send it as a bearer token.\n",
            )
        return 200, _metrics.CONTENT_TYPE, _metrics.of_worker(self._supervisor)


class _ProbeHandler(BaseHTTPRequestHandler):
    server: ProbeServer
    timeout = 5

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the client stopped waiting, which is normal
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        status, kind, body = self.server.answer(path, self.headers.get("Authorization", ""))
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        """Log nothing. Probes come every few seconds, and would fill the worker's log."""

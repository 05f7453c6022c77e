"""A stand-in for the central API and the partner system."""

import json
import secrets
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

SECRET = "sample-secret"


class Upstream(ThreadingHTTPServer):
    def __init__(self, host: str) -> None:
        super().__init__((host, 0), _Handler)
        self.central_is_down = False
        self.tokens: set[str] = set()  # clear it to expire them
        self.central_requests: list[str] = []
        self.rate_requests: list[str] = []  # the tick of each
        self.discounts: dict[str, Any] = {}  # by idempotency key

    def central(self, path: str, token: str, body: Any) -> tuple[int, Any]:
        self.central_requests.append(path)
        if self.central_is_down:
            return 503, b"<h1>Down for maintenance</h1>"
        match path.split("/")[1:]:
            case ["token"] if body == {"secret": SECRET}:
                self.tokens.add(token := secrets.token_hex(8))
                return 200, {"token": token}
            case _ if token not in self.tokens:
                return 401, None
            case ["patients", patient, topic] if len(patient) < 6:
                return 200, {"value": f"Sample {topic} of patient {patient}"}
            case ["patients", _, _]:
                return 404, {"error": "no such patient"}
        return 404, None


class _Handler(BaseHTTPRequestHandler):
    server: Upstream

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status = 200
        answer: Any = None
        if url.path == "/partner/rates":
            self.server.rate_requests += parse_qs(url.query).get("at", [])
            answer = {"Sample bond fund": 215, "Sample equity fund": 640}
        elif url.path == "/partner/discounts":
            self.server.discounts[self.headers["Idempotency-Key"]] = body
        else:
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, answer = self.server.central(url.path.removeprefix("/central"), token, body)
        is_page = isinstance(answer, bytes)
        data = answer if is_page else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if is_page else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        with suppress(ConnectionError):  # the client may have stopped waiting
            self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because the requests would fill the terminal."""

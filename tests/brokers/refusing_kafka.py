"""A server that speaks enough of Kafka's protocol to refuse things. The mock cluster never does.

It accepts one SASL PLAIN password, and has no topics.
"""

import contextlib
import socketserver
import struct
import threading

from tests.support.server import HOST

PRODUCE, FETCH, METADATA, COORDINATOR, HANDSHAKE, VERSIONS, AUTHENTICATE = 0, 1, 3, 10, 17, 18, 36
PRODUCER_ID = 22
# The highest version of each request.
OFFERED = {PRODUCE: 3, FETCH: 4, METADATA: 1, HANDSHAKE: 1}
OFFERED |= {COORDINATOR: 0, AUTHENTICATE: 0, PRODUCER_ID: 0}
UNKNOWN_TOPIC, NO_COORDINATOR, WRONG_LOGIN = 3, 15, 58


def text(value):
    return struct.pack(">h", len(value)) + value


def read_text(data):
    (size,) = struct.unpack_from(">h", data)
    return data[2 : 2 + size], data[2 + size :]


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while size := self.rfile.read(4):
                request = self.rfile.read(int.from_bytes(size))
                kind, _, number = struct.unpack_from(">hhi", request)
                if kind == AUTHENTICATE and self.server.hangs_up:
                    return
                reply = struct.pack(">i", number) + self.reply(kind, read_text(request[8:])[1])
                self.wfile.write(struct.pack(">i", len(reply)) + reply)

    def reply(self, kind, body):
        if kind == VERSIONS:
            offers = b"".join(struct.pack(">hhhx", key, 0, most) for key, most in OFFERED.items())
            return struct.pack(">hb", 0, len(OFFERED) + 1) + offers + bytes(5)
        if kind == HANDSHAKE:
            return struct.pack(">hi", 0, 1) + text(b"PLAIN")
        if kind == AUTHENTICATE:
            right = body.rpartition(b"\0")[2].decode() == self.server.password
            why = text(b"" if right else b"Invalid username or password")
            return struct.pack(">h", 0 if right else WRONG_LOGIN) + why + bytes(4)
        if kind == PRODUCER_ID:
            return struct.pack(">ihqh", 0, 0, 1, 0)
        if kind == COORDINATOR:
            return struct.pack(">hi", NO_COORDINATOR, -1) + text(b"") + bytes(4)
        assert kind == METADATA
        count, body, topics = max(int.from_bytes(body[:4], signed=True), 0), body[4:], b""
        for _ in range(count):
            topic, body = read_text(body)
            topics += struct.pack(">h", UNKNOWN_TOPIC) + text(topic) + bytes(5)
        this_node = struct.pack(">ii", 1, 1) + text(HOST.encode())
        return this_node + struct.pack(">ihii", self.server.port, -1, 1, count) + topics


class RefusingKafka(socketserver.ThreadingTCPServer):
    daemon_threads = True
    password = "a+b/c"
    hangs_up = False  # in the middle of a login

    def __init__(self):
        super().__init__((HOST, 0), Handler)
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

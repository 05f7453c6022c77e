"""Private Redis or Valkey servers: plain ones, sentinels and cluster nodes."""

import contextlib
import os
import shutil

import redis

from tests.support.server import HOST, Server, binary, free_port


def program():
    """Valkey if $TARRY_TEST_BIN has it, else Redis."""
    valkey = shutil.which("valkey-server", path=os.environ.get("TARRY_TEST_BIN", ""))
    return valkey or binary("redis-server", "redis-server")


class RedisServer(Server):
    """`lines` are added to its configuration file, and `login` is how the test itself connects."""

    def __init__(self, *lines, **login):
        super().__init__()
        self.lines, self.login = list(lines), login
        self.node = f"{HOST}:{self.port}"
        self.url = f"redis://{self.node}/0"

    def defaults(self):
        # With "everysec" even the write to the file may be put off, and a kill would lose it.
        # With "no" the write comes before the reply, and only the fsync is left out.
        fsync = "always" if self.durable else "no"
        return ['save ""', "appendonly yes", f"appendfsync {fsync}", "repl-diskless-sync-delay 0"]

    def prepare(self):
        lines = [f"bind {HOST}", f"port {self.port}", *self.defaults(), *self.lines]
        (self.path / "server.conf").write_text("\n".join(lines) + "\n")

    def command(self):
        return [program(), str(self.path / "server.conf")]

    def ask(self, *command):
        connection = redis.Connection(
            host=HOST, port=self.port, protocol=2, socket_timeout=30, **self.login
        )
        try:
            connection.send_command(*command)
            return connection.read_response()
        finally:
            connection.disconnect()

    def client(self):
        """A client that keeps one connection open."""
        return redis.Redis(HOST, self.port, protocol=2, single_connection_client=True, **self.login)

    def info(self):
        lines = self.ask("INFO").decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.ask("PING")


class Sentinel(RedisServer):
    def defaults(self):
        return []

    def command(self):
        return [*super().command(), "--sentinel"]


class ClusterNode(RedisServer):
    def __init__(self):
        self.bus = free_port()
        super().__init__("cluster-enabled yes", f"cluster-port {self.bus}")

    @property
    def id(self):
        return self.ask("CLUSTER", "MYID")

"""Private Redis or Valkey servers: plain ones, sentinels and cluster nodes."""

import contextlib
import os
import shutil

import redis
from redis.crc import key_slot

from tests.support.server import HOST, Server, binary, free_port
from tests.support.waiting import until

SLOTS = 16384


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
    def __init__(self, *lines):
        self.bus = free_port()
        super().__init__("cluster-enabled yes", f"cluster-port {self.bus}", *lines)

    @property
    def id(self):
        return self.ask("CLUSTER", "MYID")

    def is_ready(self, others):
        """Whether it serves requests, and knows all the others."""
        known = self.ask("CLUSTER", "NODES")
        has_all = all(other.id in known for other in others)
        return has_all and b"cluster_state:ok" in self.ask("CLUSTER", "INFO")


class RedisCluster(contextlib.AbstractContextManager):
    """Primaries with equal shares of the slots. What a test does to it, it does to every node."""

    def __init__(self, *lines, primaries=3, partitions=16):
        self._lines = ["cluster-require-full-coverage no", *lines]
        self.nodes = [ClusterNode(*self._lines) for _ in range(primaries)]
        self.port, self.other_ports = self.nodes[0].port, [node.port for node in self.nodes[1:]]
        hosts = ",".join(node.node for node in self.nodes)
        self.url = f"redis+cluster://{hosts}?partitions={partitions}"

    def __enter__(self):
        try:
            for place, node in enumerate(self.nodes):
                first, end = (n * SLOTS // len(self.nodes) for n in (place, place + 1))
                node.__enter__().ask("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
                node.ask("CLUSTER", "SET-CONFIG-EPOCH", place + 1)
                self._introduce(node, self.nodes[:place])
            self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            if node.path:
                node.__exit__()

    def _introduce(self, node, others):
        for other in others:
            node.ask("CLUSTER", "MEET", HOST, other.port, other.bus)

    def running(self):
        return [node for node in self.nodes if not node.process or node.process.poll() is None]

    def wait_until_ready(self):
        until(lambda: all(node.is_ready(self.running()) for node in self.running()), 60)

    def add_node(self, replica_of=None):
        others = self.running()
        self.nodes.append(node := ClusterNode(*self._lines))
        self._introduce(node.__enter__(), others)
        self.wait_until_ready()
        if replica_of:
            node.ask("CLUSTER", "REPLICATE", replica_of.id)
            until(lambda: node.info().get("master_link_status") == "up", 60)
            mark = b"slave " + replica_of.id
            until(lambda: all(mark in other.ask("CLUSTER", "NODES") for other in others), 60)
        return node

    def move_slot(self, slot, source, target):
        """As `redis-cli --cluster reshard` does, ten keys at a time."""
        target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        with source.client() as client:
            while keys := client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 10):
                client.execute_command("MIGRATE", HOST, target.port, "", 0, 60_000, "KEYS", *keys)
        for node in (target, source):
            node.ask("CLUSTER", "SETSLOT", slot, "NODE", target.id)

    def slots_of(self, node):
        """The slots in which this node has keys."""
        return sorted({key_slot(key) for key in node.ask("KEYS", "*")})

    def ask(self, *command):
        return [node.ask(*command) for node in self.running()]

    def kill(self):
        for node in self.nodes:
            node.kill()

    def start(self):
        for node in self.nodes:
            node.start()
        self.wait_until_ready()

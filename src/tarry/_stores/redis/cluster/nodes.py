"""Which primary has each partition, and which partitions cannot be reached."""

import contextlib
import threading
import time
from concurrent.futures import Future
from functools import partial

import redis
from redis.exceptions import MovedError

from tarry._errors import TarryError
from tarry._forking import reset_after_fork, start_thread
from tarry._stores.common.pool import ConnectionPool, PoolTimeout, ServerFull
from tarry._stores.partial_outage import is_skipping
from tarry._stores.redis.client import ServerRoute
from tarry._stores.redis.config import Node, RedisConfig
from tarry._stores.redis.connection import RedisConnection, time_left
from tarry._stores.redis.connector import Connector
from tarry._stores.redis.errors import is_temporary

Pool = ConnectionPool[RedisConnection]

_PROBE_EVERY = 0.1
_PROBE_TIMEOUT = 2.0
_ERRORS = (redis.RedisError, TarryError, ServerFull, OSError)


class Nodes:
    """It has one pool for each primary. While a prefix is down, a thread tries to reach it."""

    def __init__(self, config: RedisConfig, connector: Connector, prefixes: list[bytes]) -> None:
        self.config, self.connector, self._prefixes = config, connector, prefixes
        self.owners: dict[bytes, Node] = {}
        self.pools: dict[Node, Pool] = {}
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.down: frozenset[bytes] = frozenset()
        self._stop_probing: threading.Event | None = None
        self._discovery: Future[None] | None = None

    def owner(self, prefix: bytes, deadline: float) -> Node:
        if not self.owners:
            # On another thread, because name look-ups keep to no deadline. Callers share it.
            with self._lock:
                under_way = self._discovery and not self._discovery.done() and self._discovery
                discovery = self._discovery = under_way or Future()
            discover = partial(self._discover_for, discovery, deadline)
            if not under_way and not start_thread("tarry-connect", discover):
                discover()
            try:
                discovery.result(time_left(deadline))
            except TimeoutError:
                raise redis.TimeoutError("Timeout waiting for the cluster's nodes") from None
        return self.owners[prefix]

    def _discover_for(self, callers: Future[None], deadline: float) -> None:
        try:
            self._discover(deadline)
        except Exception as error:
            callers.set_exception(error)
        else:
            callers.set_result(None)

    def _discover(self, deadline: float) -> None:
        found = self.connector.discovery.find_owners(self._prefixes, deadline)
        self.owners = dict(zip(self._prefixes, found, strict=True))

    def pool(self, node: Node) -> Pool:
        if node not in self.pools:
            pool = ConnectionPool(
                partial(self.connector.connect_to, node), self.config.max_connections
            )
            self.pools.setdefault(node, pool)
        return self.pools[node]

    def on_error(self, prefix: bytes, pool: Pool | None, error: Exception) -> None:
        node = next((node for node, own in self.pools.copy().items() if own is pool), None)
        if node is None:
            return
        if isinstance(error, MovedError):
            self.owners[prefix] = error.host or node[0], error.port
        elif isinstance(error, redis.ConnectionError | redis.TimeoutError | PoolTimeout):
            self.connector.discovery.ask_last(node)
            self._mark_down({own for own, owner in self.owners.items() if owner == node})
        elif is_temporary(self.config, error):
            self._mark_down({prefix})

    def _mark_down(self, prefixes: set[bytes]) -> None:
        with self._lock:
            self.down |= prefixes
            if self._stop_probing:
                return
            stop = self._stop_probing = threading.Event()
        start_thread("tarry-probe", partial(self._keep_probing, stop))

    def _keep_probing(self, stop: threading.Event) -> None:
        pause = _PROBE_EVERY / 8
        while not stop.wait(pause):
            with contextlib.suppress(*_ERRORS):
                self._discover(time.monotonic() + _PROBE_TIMEOUT)
            for node in {self.owners[prefix] for prefix in self.down}:
                with contextlib.suppress(*_ERRORS):
                    self._probe(node)
            with self._lock:
                if not self.down and self._stop_probing is stop:
                    self._stop_probing = None
                    return
            pause = min(2 * pause, 5 * _PROBE_EVERY)

    def _probe(self, node: Node) -> None:
        deadline = time.monotonic() + _PROBE_TIMEOUT
        with contextlib.closing(self.connector.connect_to(node, deadline)) as connection:
            for prefix in [prefix for prefix in self.down if self.owners[prefix] == node]:
                with contextlib.suppress(redis.ResponseError):
                    connection.execute(deadline, b"EXISTS", prefix)
                    with self._lock:
                        self.down -= {prefix}

    def close(self) -> None:
        with self._lock:
            stop, self._stop_probing, self.down = self._stop_probing, None, frozenset()
        if stop:
            stop.set()
        for pool in self.pools.copy().values():
            pool.close_all()


class SlotRoute(ServerRoute):
    """The way to the primary of a prefix. Of several, it takes the first that is up."""

    def __init__(self, nodes: Nodes, prefixes: list[bytes]) -> None:
        self._nodes, self._prefixes = nodes, prefixes
        self.connect = lambda deadline: nodes.connector.connect_to(self._node(deadline), deadline)

    def _prefix(self) -> bytes:
        return next((p for p in self._prefixes if p not in self._nodes.down), self._prefixes[0])

    def _node(self, deadline: float) -> Node:
        return self._nodes.owner(self._prefix(), deadline)

    def pool(self, deadline: float) -> Pool:
        return self._nodes.pool(self._node(deadline))

    def on_error(self, pool: Pool | None, error: Exception) -> bool:
        self._nodes.on_error(self._prefix(), pool, error)
        return isinstance(error, MovedError) or not is_skipping() or len(self._prefixes) > 1

    @property
    def is_starved(self) -> bool:
        return any(pool.starved for pool in self._nodes.pools.copy().values())

    def close(self) -> None:
        self._nodes.close()

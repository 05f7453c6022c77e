"""Asking Sentinel or Cluster, through redis-py, which server holds a namespace."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.exceptions import ClusterDownError, RedisClusterException
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, Sentinel

from tarry._errors import ConfigError
from tarry._stores.redis.config import Node, RedisConfig
from tarry._stores.redis.connection import time_left
from tarry._stores.redis.errors import is_permanent


class _SlotMap(RedisCluster):
    def command(self, **_: Any) -> dict[str, Any]:
        """redis-py asks the first primary for its commands, and fails if that one is silent."""
        return {}


class Discovery:
    """Each call makes new redis-py clients, because a client's timeouts cannot be changed."""

    def __init__(self, config: RedisConfig, prefix: bytes) -> None:
        self._config = config
        self._prefix = prefix
        self._nodes = config.nodes
        self._service = config.service

    def find_primary(self, deadline: float) -> Node:
        if self._config.topology == "sentinel":
            return self._ask_sentinels(deadline)
        if self._config.topology == "cluster":
            return self.find_owners([self._prefix], deadline)[0]
        return self._nodes[0] if self._nodes else ("", 0)

    def _client_options(self, deadline: float, login: dict[str, Any]) -> dict[str, Any]:
        # A silent node must leave time for the next node, and for the request itself.
        timeout = time_left(deadline) / min(4, len(self._nodes) + 1)
        return {
            "socket_timeout": timeout, "socket_connect_timeout": timeout, "protocol": 2,
            "retry": Retry(NoBackoff(), 0), **login,
        }  # fmt: skip

    def _ask_sentinels(self, deadline: float) -> Node:
        nodes, options = self._nodes, self._client_options(deadline, self._config.sentinel_login)
        if self._config.tls is not None:
            options.update(self._config.tls, ssl=True)
        sentinel: Any = Sentinel(nodes, sentinel_kwargs=options)
        node_of = dict(zip(sentinel.sentinels, nodes, strict=True))
        try:
            self._service = self._service or self._check_service(sentinel.sentinels)
            host, port = sentinel.discover_master(self._service)
        except MasterNotFoundError:
            # redis-py raises the same error for a failover, a wrong password and a wrong name.
            self._check_service(sentinel.sentinels)
            raise
        finally:
            for client in node_of:
                client.close()
        self._nodes = [node_of[client] for client in sentinel.sentinels]  # the last to answer first
        return host, port

    def _check_service(self, sentinels: list[Any]) -> str:
        """Return the service's name, or raise the reason why no sentinel knows it."""
        config, errors = self._config, list[Exception]()
        for client in sentinels:
            try:
                names: list[str] = sorted(client.sentinel_masters())
            except redis.RedisError as error:
                errors.append(error)
                continue
            if self._service in names:
                return self._service
            if not self._service and len(names) == 1:
                return names[0]
            problem = (
                f"know no service {self._service!r}" if self._service else "need ?master_name="
            )
            known = ", ".join(names) or "none"
            errors.append(
                ConfigError(f"The sentinels of {config.description} {problem}. They know: {known}")
            )
        # A sentinel that is only down may know the service, so its error is reported first.
        raise next((error for error in errors if not is_permanent(config, error)), errors[0])

    def ask_last(self, node: Node) -> None:
        """This node may be down, so ask the others first."""
        self._nodes = sorted(self._nodes, key=node.__eq__)

    def find_owners(self, keys: list[bytes], deadline: float) -> list[Node]:
        """The cluster's primary for each key."""
        options = self._client_options(deadline, self._config.login)
        # redis-py 6 drops some TLS options of a cluster. It does use a connection class, but only
        # when the first node is given as a URL.
        if self._config.tls is not None:
            options["connection_class"] = _connection_class(self._config.tls)
        (host, port), *others = self._nodes
        options["url"] = f"redis://[{host}]:{port}" if ":" in host else f"redis://{host}:{port}"
        options["startup_nodes"] = [ClusterNode(*n) for n in others]  # type: ignore[no-untyped-call]
        try:
            with _SlotMap(require_full_coverage=False, **options) as cluster:
                known = [(node.host, node.port) for node in cluster.get_nodes()]
                self._nodes = list(dict.fromkeys(self._nodes + known))
                primaries = [cluster.get_node_from_key(key) for key in keys]
        except RedisClusterException as error:
            # This class is no RedisError. Its cause is what the last node said.
            if isinstance(error.__cause__, redis.RedisError):
                raise error.__cause__ from None
            if "Cluster mode is not enabled" in str(error):
                raise ConfigError(
                    f"{self._config.description} cannot be used as given: it is not a cluster"
                ) from None
            raise ClusterDownError(str(error)) from None
        return [(primary.host, primary.port) for primary in primaries]


def _connection_class(tls: dict[str, Any]) -> type[redis.SSLConnection]:
    class ConfiguredConnection(redis.SSLConnection):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | tls)

    return ConfiguredConnection

"""Opening a connection to the primary, and checking that tarry can use that server."""

import itertools
import logging

import redis
from redis import exceptions

from tarry._errors import ConfigError
from tarry._stores.common.pool import ServerFull
from tarry._stores.redis import scripts
from tarry._stores.redis.config import Node, RedisConfig
from tarry._stores.redis.connection import RedisConnection
from tarry._stores.redis.discovery import Discovery
from tarry._stores.redis.errors import server_hung_up

log = logging.getLogger("tarry")

OLDEST_VERSION = 7
# The format of a namespace with partitions is this plus their number. So a process that does not
# expect them refuses it, in every release.
PARTITIONED = 1000


class Connector:
    def __init__(self, config: RedisConfig, prefix: bytes, migrate: bool) -> None:
        self._config = config
        self._prefix = prefix
        self._migrate = migrate
        self.discovery = Discovery(config, prefix)
        self._has_answered = False
        self._has_opened_namespace = False
        self._checks_with_risks = itertools.count()

    def connect(self, deadline: float) -> RedisConnection:
        """Return a connection to a namespace that is ready for use."""
        connection = self.connect_to(None, deadline)
        try:
            # On every connection, because a server that restarted may have lost its data.
            found = connection.run_script(
                deadline, scripts.MIGRATE, self._prefix, int(self._migrate)
            )
            if not self._has_opened_namespace:  # a running process goes on through an upgrade
                self.refuse_newer_format(found)
            if found < scripts.BASE_FORMAT and not self._migrate:
                raise self.not_set_up()
        except BaseException:
            connection.close()
            raise
        self._has_opened_namespace = True
        return connection

    def connect_to(self, node: Node | None, deadline: float) -> RedisConnection:
        """Connect without looking at the namespace. None stands for the namespace's primary."""
        config, connection = self._config, None
        try:
            connection = RedisConnection(
                config, node or self.discovery.find_primary(deadline), deadline
            )
            self._check_server(connection, deadline)
        except BaseException as error:
            if connection:
                connection.close()
            if isinstance(error, redis.ConnectionError):
                self._explain_refusal(error)
            raise
        self._has_answered = True
        return connection

    def not_set_up(self) -> ConfigError:
        return ConfigError(
            f"{self._config.description} is not set up for this version of tarry, and "
            "migrate is off: run `tarry migrate`"
        )

    def refuse_newer_format(self, found: int) -> None:
        if found > PARTITIONED:
            raise ConfigError(
                f"This namespace of {self._config.description} has {found - PARTITIONED} "
                f"partitions. Write ?partitions={found - PARTITIONED} in the URL"
            )
        if found > scripts.BASE_FORMAT:
            raise ConfigError(
                f"{self._config.description} holds data in format {found}. This version of tarry "
                f"knows only format {scripts.BASE_FORMAT}: upgrade tarry"
            )

    def _explain_refusal(self, error: redis.ConnectionError) -> None:
        # At maxclients, the server often closes the connection before its reason can be read.
        if "max number of clients" in str(error) or (server_hung_up(error) and self._has_answered):
            raise ServerFull(str(error)) from None
        if server_hung_up(error) and self._config.tls is None and not self._config.socket_path:
            raise redis.ConnectionError(
                f"{str(error).rstrip('.')}. If the server needs TLS, write rediss://"
            ) from None

    def _check_server(self, connection: RedisConnection, deadline: float) -> None:
        # Providers disable CONFIG, but INFO has the same facts.
        try:
            info = parse_info(connection.execute(deadline, "INFO"))
        except exceptions.NoPermissionError:
            return
        where = self._config.description
        version = info.get("redis_version", str(OLDEST_VERSION))
        if int(version.partition(".")[0]) < OLDEST_VERSION:
            raise ConfigError(
                f"{where} runs Redis {version}; tarry needs Redis {OLDEST_VERSION} or later, "
                "or Valkey"
            )
        if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
            raise ConfigError(f"{where} is a sentinel: use redis+sentinel://host:port/service")
        if info.get("role") == "slave":
            raise exceptions.ReadOnlyError("it is a read-only replica")
        if info.get("loading") == "1":  # while it loads, it reports that it has no append-only file
            raise exceptions.BusyLoadingError("it is loading its data")
        risks = _risks_of_data_loss(info)
        if risks and next(self._checks_with_risks) == 0:
            log.warning("%s can lose data: %s", where, "; ".join(risks))


def parse_info(reply: bytes) -> dict[str, str]:
    lines = reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def _risks_of_data_loss(info: dict[str, str]) -> list[str]:
    risks = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        evicted = "jobs" if policy.startswith("allkeys") else "locks and leases"
        risks.append(f"maxmemory-policy {policy} may evict {evicted}, so set it to noeviction")
    if info.get("aof_enabled") == "0":
        risks.append("a restart loses jobs that no snapshot holds, so set appendonly to yes")
    return risks

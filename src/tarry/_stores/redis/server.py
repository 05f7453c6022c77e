"""Finding the server that holds a namespace, and checking that it is fit to."""

import contextlib
import logging
import ssl
import threading
import time
from typing import Any

import redis
from redis import exceptions
from redis.crc import key_slot

from tarry._errors import ConfigError, StoreUnavailable, TarryError
from tarry._stores.redis import scripts
from tarry._stores.redis.address import Address, Node
from tarry._stores.redis.link import Link

log = logging.getLogger("tarry")

OLDEST_VERSION = 7
_PASSING = (
    exceptions.BusyLoadingError,
    exceptions.ReadOnlyError,
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
)
_REFUSALS = ("DB index", "SELECT is not allowed", "unknown command", "DENIED", "ERR unknown")


class Server:
    def __init__(self, address: Address, prefix: bytes, migrate: bool) -> None:
        self._address = address
        self._prefix = prefix
        self._migrate = migrate
        self._guides = address.nodes  # whom to ask where the primary is, the last to answer first
        self._unwarned = threading.Lock()  # taken for good by the one thread that warns

    def connect(self, deadline: float, *, migrated: bool = True) -> Link:
        """A connection to the primary. With `migrated`, the namespace is ready for use."""
        address = self._address
        node = self._locate(deadline) if address.topology else address.nodes[0]
        link = Link(node, deadline, address.tls, db=address.db, **address.login)
        try:
            self._inspect(link, deadline)
            if migrated:
                found = link.run(deadline, scripts.MIGRATE, self._prefix, int(self._migrate))
                if found < scripts.FORMAT and not self._migrate:
                    raise ConfigError(
                        f"{address.description} is not set up for this version of tarry, and "
                        "migrate is off: run `tarry migrate`"
                    )
        except BaseException:
            link.close()
            raise
        return link

    def _locate(self, deadline: float) -> Node:
        address, guides = self._address, self._guides
        sentinel = address.topology == "sentinel"
        login = address.sentinel_login if sentinel else address.login
        ask = self._ask_sentinel if sentinel else self._ask_cluster
        failures: list[Exception] = []
        for index, guide in enumerate(guides):
            # A silent guide must leave time for the next, and for the work itself.
            now = time.monotonic()
            share = now + (deadline - now) / min(3, len(guides) - index)
            try:
                with contextlib.closing(Link(guide, share, address.tls, **login)) as link:
                    primary, others = ask(link, guide, share)
            except (redis.RedisError, ConfigError) as error:
                failures.append(error)
                self._guides = [*(other for other in self._guides if other != guide), guide]
            else:
                self._guides = list(dict.fromkeys([guide, *address.nodes, *others]))
                return primary
        # One guide that is merely down may yet have the answer that the others lack.
        raise next((error for error in failures if not self._hopeless(error)), failures[0])

    def _ask_sentinel(self, link: Link, _: Node, deadline: float) -> tuple[Node, list[Node]]:
        service = self._address.service
        found = link.ask(deadline, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        if found is None:
            raise ConfigError(
                f"The sentinels of {self._address.description} know no service {service!r}"
            )
        return (found[0].decode(), int(found[1])), []

    def _ask_cluster(self, link: Link, guide: Node, deadline: float) -> tuple[Node, list[Node]]:
        slot, primary, everyone = key_slot(self._prefix), None, []
        for first, last, *members in link.ask(deadline, "CLUSTER", "SLOTS"):
            nodes = [(host.decode() if host else guide[0], port) for host, port, *_ in members]
            everyone += nodes
            if first <= slot <= last:
                primary = nodes[0]
        if primary is None:
            raise exceptions.ClusterDownError(f"no node serves slot {slot}")
        return primary, everyone

    def _inspect(self, link: Link, deadline: float) -> None:
        # Hosted servers disable CONFIG, but INFO tells as much.
        try:
            lines = link.ask(deadline, "INFO").decode(errors="replace").splitlines()
        except exceptions.NoPermissionError:
            return
        info: dict[str, Any] = dict(line.split(":", 1) for line in lines if ":" in line)
        where = self._address.description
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
        if info.get("loading") == "1":  # until it is done, it reports having no append-only file
            raise exceptions.BusyLoadingError("it is loading its data")
        if (found := risks(info)) and self._unwarned.acquire(blocking=False):
            log.warning("%s can lose data: %s", where, "; ".join(found))

    def passes(self, error: Exception) -> bool:
        """Whether `error` comes from a restart or failover that is worth waiting out."""
        if self._hopeless(error):
            return False
        moving = bool(self._address.topology) and isinstance(error, redis.ConnectionError)
        return moving or isinstance(error, _PASSING) or str(error).startswith("BUSY ")

    def _hopeless(self, error: Exception) -> bool:
        return isinstance(self.explain(error), ConfigError)

    def explain(self, error: Exception) -> TarryError:
        if isinstance(error, TarryError):
            return error
        where = self._address.description
        text = str(error).partition(", with args")[0]  # the server quotes them, passwords too
        cause = error.__cause__ or error.__context__
        if isinstance(error, exceptions.AuthenticationError) or text.startswith("AUTH "):
            return ConfigError(f"{where} refused the login: check the user name and password")
        if isinstance(error, exceptions.NoPermissionError) or _denied_in_script(text):
            return ConfigError(f"{where} does not give this user enough rights: {text}")
        if isinstance(cause, ssl.SSLCertVerificationError):
            return ConfigError(
                f"The certificate of {where} is not trusted ({cause.verify_message}): "
                "give its authority's file as ?ssl_ca_certs="
            )
        if isinstance(error, exceptions.InvalidResponse):
            return ConfigError(f"{where} does not answer like Redis: check the host and port")
        if isinstance(error, exceptions.MovedError) and self._address.topology != "cluster":
            return ConfigError(f"{where} is a node of a cluster: use redis+cluster://")
        if text.startswith("NEWERFORMAT"):
            return ConfigError(
                f"{where} holds data in format {text.split()[1]}, which is newer than this "
                f"version of tarry knows ({scripts.FORMAT}): upgrade tarry"
            )
        if text.startswith(_REFUSALS) or "cluster support disabled" in text:
            return ConfigError(f"{where} cannot be used as given: {text}")
        if isinstance(error, exceptions.OutOfMemoryError) or text.startswith("OOM"):
            return StoreUnavailable(
                f"{where} is out of memory: let workers drain it, or raise maxmemory"
            )
        return StoreUnavailable(f"{where} is unavailable: {text}")


def _denied_in_script(text: str) -> bool:
    return "ACL failure in script" in text or "user executing the script" in text


def risks(info: dict[str, Any]) -> list[str]:
    found = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        victims = "jobs" if policy.startswith("allkeys") else "locks and leases"
        found.append(f"maxmemory-policy {policy} may evict {victims}, so set it to noeviction")
    if info.get("aof_enabled") == "0":
        found.append("a restart loses jobs that no snapshot holds, so set appendonly to yes")
    return found

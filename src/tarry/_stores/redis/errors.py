"""What redis-py's errors mean for the caller: wait, fix the settings, or try again later."""

import re

import redis
from redis import exceptions

from tarry._errors import ConfigError, StoreUnavailable, TarryError
from tarry._stores.contract import RecordLocked
from tarry._stores.redis.config import RedisConfig

_DURING_FAILOVER = (
    exceptions.BusyLoadingError,
    exceptions.ReadOnlyError,
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
)
_WRONG_SETTING = ("DB index", "SELECT is not allowed", "unknown command", "DENIED", "ERR unknown")
_DENIED_IN_SCRIPT = ("ACL failure in script", "user executing the script")
_HUNG_UP = ("Connection closed by server", "reset by peer", "Broken pipe", "EOF occurred")


def is_permanent(config: RedisConfig, error: Exception) -> bool:
    """Whether the error will not stop until someone changes a setting."""
    return isinstance(translate_error(config, error), ConfigError)


def is_temporary(config: RedisConfig, error: Exception) -> bool:
    """Whether the error comes from a restart, a failover or a long script, so waiting helps."""
    if is_permanent(config, error):
        return False
    primary_may_move = bool(config.topology) and isinstance(error, redis.ConnectionError)
    return primary_may_move or isinstance(error, _DURING_FAILOVER) or str(error).startswith("BUSY ")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, exceptions.OutOfMemoryError) or str(error).startswith("OOM")


def server_hung_up(error: Exception) -> bool:
    return isinstance(error, redis.ConnectionError) and any(t in str(error) for t in _HUNG_UP)


class OutOfMemory(StoreUnavailable):
    """The server has reached `maxmemory`, and refused a write."""


class Locked(RecordLocked):
    """A prepared transaction holds something that a script needs. See lua/prepare.lua."""

    def __init__(self, lock: str, now: float) -> None:
        super().__init__("a transaction of another process holds a job or a record")
        self.transaction, decider, prepared_at, patience = lock.split()
        self.decider = int(decider)
        self.is_overdue = abs(now - float(prepared_at)) > float(patience)


def translate_error(config: RedisConfig, error: Exception) -> TarryError:
    if isinstance(error, TarryError):
        return error
    if locked := re.match(r"LOCKED ((?:\S+ ){4})(\S+)", str(error)):
        return Locked(locked[1], float(locked[2]))
    where = config.description
    text = str(error).partition(", with args")[0]  # the arguments may include a password
    if isinstance(error, exceptions.AuthenticationError) or text.startswith("AUTH "):
        return ConfigError(f"{where} refused the login: check the user name and password")
    if isinstance(error, exceptions.NoPermissionError) or any(t in text for t in _DENIED_IN_SCRIPT):
        return ConfigError(f"{where} does not give this user enough rights: {text}")
    if untrusted := re.search(r"certificate verify failed: (.*?)\.?( \(_ssl|$)", text):
        return ConfigError(
            f"The certificate of {where} is not trusted ({untrusted[1]}). Give the file of "
            "its authority as ?ssl_ca_certs=. If the provider has no such file, as on Heroku, "
            "?ssl_cert_reqs=none turns the check off"
        )
    if isinstance(error, exceptions.InvalidResponse):
        return ConfigError(f"{where} does not answer like Redis: check the host and port")
    if isinstance(error, exceptions.MovedError) and config.topology != "cluster":
        return ConfigError(f"{where} is a node of a cluster: use redis+cluster://")
    if text.startswith(_WRONG_SETTING) or "cluster support disabled" in text:
        return ConfigError(f"{where} cannot be used as given: {text}")
    if is_out_of_memory(error):
        return OutOfMemory(
            f"{where} is out of memory, so it refuses new jobs and files. Run workers until they "
            "have finished and pruned enough jobs, or raise maxmemory"
        )
    return StoreUnavailable(f"{where} is unavailable: {text}")

"""The store for Redis and Valkey. `lua/prelude.lua` describes the keys."""

from tarry._stores.contract import Store
from tarry._stores.redis.cluster.store import PartitionedStore
from tarry._stores.redis.config import parse_config
from tarry._stores.redis.store import RedisStore


def open_redis(url: str, *, namespace: str, timeout: float, migrate: bool) -> Store:
    config = parse_config(url)
    kind = PartitionedStore if config.partitions else RedisStore
    return kind(config, namespace, timeout, migrate)

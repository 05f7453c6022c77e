"""The store for Redis and Valkey. `lua/prelude.lua` describes the keys."""

from tarry._stores.redis.store import RedisStore

__all__ = ["RedisStore"]

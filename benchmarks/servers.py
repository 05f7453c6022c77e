"""Fresh private servers, set up as they commonly are in production."""

from tests.support.backends import backend
from tests.support.redis_servers import RedisServer

STORES = ["sqlite", "postgres", "redis", "mysql"]


def server(store):
    # Syncing every write, as the tests do, would punish the peers that write once for each job.
    return RedisServer("appendfsync everysec") if store == "redis" else backend(store)

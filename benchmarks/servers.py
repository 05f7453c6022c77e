"""Fresh private servers, set up as they commonly are in production."""

import argparse

from tests.support.backends import backend
from tests.support.redis_servers import RedisServer

STORES = ["sqlite", "postgres", "redis", "mysql"]


def server(store):
    # Syncing every write would be unfair to the peers that write once for each job.
    return RedisServer("appendfsync everysec") if store == "redis" else backend(store)


def chosen_stores(description):
    """The command line of a benchmark whose only option is --stores."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--stores", nargs="+", default=STORES, choices=STORES)
    return parser.parse_args().stores

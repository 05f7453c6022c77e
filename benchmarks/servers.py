"""Fresh private servers, set up as they commonly are in production."""

import argparse

from tests.support.backends import backend
from tests.support.redis_servers import RedisServer

STORES = ["sqlite", "postgres", "redis", "mysql"]
NETWORK_STORES = STORES[1:]


def server(store):
    # Syncing every write would be unfair to the peers that write once for each job.
    return RedisServer("appendfsync everysec") if store == "redis" else backend(store)


def parser_with_stores(description, stores=STORES):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--stores", nargs="+", default=stores, choices=stores)
    return parser


def chosen_stores(description):
    """The command line of a benchmark whose only option is --stores."""
    return parser_with_stores(description).parse_args().stores

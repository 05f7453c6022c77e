"""Fresh private servers, set up as they commonly are in production."""

import argparse
import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from tests.support.backends import backend
from tests.support.redis_servers import RedisServer

STORES = ["sqlite", "postgres", "redis", "mysql"]
NETWORK_STORES = STORES[1:]
TITLES = {"sqlite": "SQLite", "postgres": "PostgreSQL", "redis": "Redis", "mysql": "MariaDB"}


@functools.cache
def _templates():
    folder = Path(tempfile.mkdtemp(prefix="tarry-bench-"))
    atexit.register(shutil.rmtree, folder)
    return folder


def server(store):
    # Syncing every write would be unfair to the peers that write once for each job.
    fresh = RedisServer("appendfsync everysec") if store == "redis" else backend(store)
    fresh.run_folder = _templates()  # copying an empty database is faster than creating one
    return fresh


def parser_with_stores(description, stores=STORES):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--stores", nargs="+", default=stores, choices=stores)
    return parser


def chosen_stores(description):
    """The command line of a benchmark whose only option is --stores."""
    return parser_with_stores(description).parse_args().stores

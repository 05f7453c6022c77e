"""Cached readers of a source that keeps changing.

The source is a file of lines, and its version is their number. Entries outlive the run, so only an
invalidation can make a reader see a change.
"""

import time

from tarry._cache.load import loading
from tests.chaos.journal import folder, note
from tests.chaos.work.base import Request, app, running, task
from tests.chaos.work.takeover import wait_for_takeover

KEYS = ("doctors", "rooms")
_OPTIONS = {"ttl": 3600, "tags": ["source:{key}"]}
_during_load = {}


def _lines(key):
    path = folder() / f"source-{key}"
    return path.read_text().splitlines() if path.exists() else []


def _load(key):
    version = len(_lines(key))
    time.sleep(0.05)  # so that an invalidation can arrive during the load
    return version


@app.cached(**_OPTIONS)
def relaxed(key: str) -> int:
    return _load(key)


@app.cached(**_OPTIONS, strict=True)
def strict(key: str) -> int:
    return _load(key)


@app.cached(**_OPTIONS)
def slow_load(key: str, run: str) -> int:
    version = len(_lines(key))
    _during_load.pop(run, lambda: None)()
    return version


def change(key, line, invalidate):
    with open(folder() / f"source-{key}", "a") as source:
        source.write(line + "\n")
    lines = _lines(key)
    invalidate(lines)
    note("invalidated", key=key, version=len(lines))


def read(function, key, *args):
    asked = time.monotonic()
    version = function(key, *args)
    note("read", key=key, asked=asked, version=version, by=function.__name__)


def _by_tag(key):
    return lambda _: app.cache.invalidate_tag(f"source:{key}")


@task()
def reader() -> str:
    with running() as name:
        for _ in range(4):
            for key in KEYS:
                read(relaxed, key)
                read(strict, key)
            time.sleep(0.2)
        return name


@task()
def cache_loader(takeover: str, by: str) -> str:
    """Each run invalidates what earlier runs are still loading, and then stays in its own load."""
    key = f"{takeover}-{by}"
    with running() as name:
        by_key = lambda runs: [slow_load.invalidate(key, run) for run in runs]  # noqa: E731
        change(key, name, _by_tag(key) if by == "tag" else by_key)
        leases = []

        def stay():
            leases.append(loading.get()[-1].holds_lease)
            wait_for_takeover(name, takeover)

        _during_load[name] = stay
        slow_load(key, name)
        # A load that began during an outage is kept for a second, as the manual says.
        for _ in range(2 if all(leases) else 0):
            time.sleep(0.3)
            read(slow_load, key, name)
        return name


def request_change(random):
    key = random.choice(KEYS)
    read(relaxed, key)
    by_key = lambda _: [function.invalidate(key) for function in (relaxed, strict)]  # noqa: E731
    change(key, "", random.choice([_by_tag(key), by_key]))
    read(relaxed, key)


def request_reader(random):
    request = Request("reader", 1)
    request.enqueue([request.call(reader)])


REQUESTS = [request_change, request_reader]

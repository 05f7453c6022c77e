"""The cache beside cashews, dogpile.cache and cachebox: hits, stampedes, expiry and memory."""

import argparse
import asyncio
import contextlib
import sys
import threading
import time

import psutil

import tarry
from benchmarks import cache_peers as peers
from benchmarks.cache_crowd import CALLERS, LOAD_SECONDS, PROCESSES, Run, crowd
from benchmarks.cache_plot import plot
from benchmarks.harness import table
from benchmarks.servers import STORES, server
from tarry._cache import entries
from tarry._cache.address import CacheAddress, entry_prefix, key_name
from tests.support.proxy import Proxy

PARTS = ["local", "redis", "cold", "expiry", "waiting", "memory"]
_ROUNDS = 9


def name(key: str) -> str:
    return "Dr Example"


async def aname(key: str) -> str:
    return "Dr Example"


def names(key: str) -> list[str]:
    return ["Dr Example"] * 10


def per_call(contenders, calls, clock):
    """Seconds for one call. Contenders take turns, and each keeps its best round."""

    def sync_round(function):
        start = clock()
        for _ in range(calls):
            function("cardio")
        return clock() - start

    async def async_round(function):
        start = clock()
        for _ in range(calls):
            await function("cardio")
        return clock() - start

    rounds = {label: [] for label in contenders}
    with asyncio.Runner() as runner:
        for _ in range(_ROUNDS):
            for label, function in contenders.items():
                is_async = "async" in label
                taken = runner.run(async_round(function)) if is_async else sync_round(function)
                rounds[label].append(taken / calls)
    return {label: min(taken) for label, taken in rounds.items()}


def local(urls, scale):
    url = next(iter(urls.values()))
    contenders = {
        "tarry": peers.tarry_cached(url, 3600, "local1")(name),
        "tarry, async": peers.tarry_cached(url, 3600, "local2")(aname),
        "tarry, a list of 10 decoded afresh": peers.tarry_cached(url, 3600, "local3")(names),
        "cachebox": peers.cachebox(None, 3600)(name),
        "dogpile.cache": peers.dogpile(None, 3600)(name),
        "cashews, async, no lock": peers.cashews(None, 3600, lock=False)(aname),
    }
    times = per_call(contenders, int(5000 * scale), time.thread_time)
    rows = [(label, f"{taken * 1e9:,.0f}") for label, taken in times.items()]
    return table(["Hit in the process", "ns"], rows)


def redis(urls, scale):
    import redis.asyncio

    url = urls["redis"]
    client = redis.Redis.from_url(url)
    client.set("cardio", "Dr Example")
    contenders = {
        "redis-py GET": client.get,
        "tarry, strict": peers.tarry_cached(url, 3600, "hit1", strict=True)(name),
        "tarry, no local tier": peers.tarry_cached(url, 3600, "hit2", local=0)(name),
        "tarry, strict, one tag": peers.tarry_cached(url, 3600, "hit3", strict=True, tags=["a"])(
            name
        ),
        "dogpile.cache": peers.dogpile(url, 3600)(name),
        "redis-py GET, async": redis.asyncio.Redis.from_url(url).get,
        "tarry, strict, async": peers.tarry_cached(url, 3600, "hit4", strict=True)(aname),
        "cashews, async, no lock": peers.cashews(url, 3600, lock=False)(aname),
    }
    times = per_call(contenders, int(1000 * scale), time.perf_counter)
    rows = [
        (label, f"{taken * 1e6:,.0f}", f"{taken / times['redis-py GET']:.2f}")
        for label, taken in times.items()
    ]
    return table(["Hit in Redis", "µs", "Times a sync GET"], rows)


def crowds(title, urls, seconds, options, peer_options):
    runs = {
        f"tarry on {store}": Run("tarry_cached", url, options | {"early": 0}, seconds)
        for store, url in urls.items()
    }
    if url := urls.get("redis"):
        runs["get and set on redis"] = Run("plain", url, peer_options, seconds)
        runs["dogpile.cache on redis"] = Run("dogpile", url, options, seconds)
        runs["cashews on redis"] = Run("cashews", url, options, seconds)
    rows = []
    for label, run in runs.items():
        loads, calls = crowd(run)
        if seconds:  # only the calls between the expiry and the end of the refresh
            calls = [it for it in calls if loads and it[1] >= loads[0][0] and it[0] <= loads[0][1]]
        waits = sorted(end - start for start, end in calls)
        percentiles = [waits[int((len(waits) - 1) * share)] for share in (0.5, 0.99)]
        rows.append((label, len(loads), *(f"{wait * 1000:,.2f}" for wait in percentiles)))
    title += f", {PROCESSES} x {CALLERS} callers, {LOAD_SECONDS * 1000:.0f} ms loader"
    return table([title, "Loads", "p50 ms", "p99 ms"], rows)


def cold(urls, scale):
    options = {"ttl": 3600, "name": "cold"}
    return crowds("Cold key", urls, 0, options, options)


def expiry(urls, scale):
    options = {"ttl": 2, "name": "expiry"}
    return crowds("During the refresh at expiry", urls, 3, options | {"stale": 60}, options)


def waiting(urls, scale):
    """Requests are counted on the wire, while 25 callers wait for as many keys."""
    rows = []
    for store, url in urls.items():
        if store != "sqlite":
            port = int(url.rpartition(":")[2].partition("/")[0])
            with Proxy(port) as proxy:
                rows.append((f"tarry on {store}", f"{_waiting(url, proxy):.1f}"))
    return table(["A process that waits for another's loads", "Store requests a second"], rows)


def _waiting(url, proxy):
    done, threads = threading.Event(), []
    with contextlib.ExitStack() as stack:
        for address in (url, proxy.route(url)):
            app = stack.enter_context(contextlib.closing(tarry.App(address, namespace="waiting")))
            for key in range(CALLERS):
                arguments = {"key": f"slow:{key}", "loader": done.wait, "ttl": 60}
                threads.append(threading.Thread(target=app.cache.get_or_load, kwargs=arguments))
                threads[-1].start()
            time.sleep(1.5)
        before, start = proxy.requests, time.monotonic()
        time.sleep(3)
        rate = (proxy.requests - before) / (time.monotonic() - start)
        done.set()
        for thread in threads:
            thread.join()
    return rate


def memory(urls, scale):
    """The entries are written in bulk beforehand, as a million loads would take many minutes."""
    total, bound = int(1_000_000 * scale), 32 << 20
    with server("sqlite") as backend, contextlib.closing(tarry.App(backend.url)) as app:

        @app.cached(ttl=3600, key="row:{id}")
        def row(id: int) -> str:
            raise AssertionError("every key is in the store")

        def fill(tx):
            new_entry = entries.NewEntry(b'"%b"' % (b"x" * 100), 3600, 0, 0)
            for number in range(first, min(first + 5000, total)):
                address = CacheAddress(entry_prefix("row:*"), key_name(f"row:{number}"))
                entries.write(tx, address, entries.LoadLease(str(number)), new_entry)

        for first in range(0, total, 5000):  # noqa: B007
            app._core.store.transact(fill)
        row(0)
        process, rows = psutil.Process(), []
        base = process.memory_info().rss
        for number in range(total):
            row(number)
            if number + 1 in (total // 100, total // 10, total // 2, total):
                grown = process.memory_info().rss - base
                rows.append((f"{number + 1:,}", f"{grown / 2**20:.1f}"))
    return table(["Distinct keys read", f"Growth of RSS in MiB (bound: {bound >> 20})"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", default=STORES, choices=STORES)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--scale", type=float, default=1.0, help="of the numbers of calls and keys")
    parser.add_argument("--plot", metavar="FILE", help="only draw database load through an expiry")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        stores = ["redis"] if arguments.plot else arguments.stores
        urls = {store: stack.enter_context(server(store)).url for store in stores}
        if arguments.plot:
            plot(urls["redis"], arguments.plot)
            return
        # Measure memory first. The other parts leave freed memory, which it would reuse.
        tables = {}
        for part in sorted(arguments.parts, key=lambda part: part != "memory"):
            if part != "redis" or "redis" in urls:
                print(part, file=sys.stderr)
                tables[part] = globals()[part](urls, arguments.scale)
    print("\n\n".join(tables[part] for part in PARTS if part in tables))


if __name__ == "__main__":
    main()

"""Workflows that wait, receive signals and run children: tarry, and its peers on PostgreSQL."""

import importlib
import statistics
import time

import tarry
from benchmarks import figures, stopwatch
from benchmarks.figures import show
from benchmarks.harness import Workers, drain_seconds, table, wait_for
from benchmarks.link import Link
from benchmarks.servers import STORES, parser_with_stores
from benchmarks.trial import trial
from tarry.testing import drain

WAITING = 100_000
PROBES = 100
# How many orders give each library a drain of a few seconds.
ORDERS = {"tarry": 2000, "absurd": 400, "dbos": 200}


def _library(name):
    suffix = "_orders" * (name == "tarry")
    return importlib.import_module(f"benchmarks.peers.{name}{suffix}")


def _idle_worker(ours):
    with Workers(ours.WORKERS) as workers:
        ours.child.enqueue(0).result(60)
        time.sleep(3)
        before = workers.cpu()
        time.sleep(15)
        return (workers.cpu() - before) / 15, workers.memory()


def idle():
    ours = _library("tarry")
    empty_cpu, empty_memory = _idle_worker(ours)
    calls = [ours.sleeper.prepare(), ours.listener.prepare(0, 86400)] * 500
    for _ in range(WAITING // len(calls)):
        ours.app.enqueue_many(calls)
    with Workers(ours.WORKERS):
        suspended = {"scheduled": WAITING // 2, "waiting": WAITING // 2}
        wait_for(lambda: suspended.items() <= ours.app.counts()["default"].items(), 0.5)
    cpu, memory = _idle_worker(ours)
    return {"empty_cpu": empty_cpu, "cpu": cpu, "empty_memory": empty_memory, "memory": memory}


def signal(name):
    """The time from the call that sends a signal to the next line of its workflow."""
    library, watch, waits = _library(name), stopwatch.shared, []
    library.fill_orders(0)
    with Workers(library.WORKERS):
        for number in range(PROBES + 5):
            send = library.listen(number)
            time.sleep(3 if number == 0 else 0.1 + number % 7 / 200)
            asked = time.monotonic()
            send()
            wait_for(lambda: watch.counts[number], 0.005, 60)  # noqa: B023
            waits.append(1000 * (watch.starts[number] - asked))
    return {"p50": statistics.median(waits[5:]), "p90": statistics.quantiles(waits[5:], n=10)[-1]}


def gather():
    ours, found = _library("tarry"), {}
    with Workers(ours.WORKERS):
        for children in (100, 1000, 10_000, 100_000):
            stopwatch.shared.clear()
            job = ours.parent.enqueue(children)
            assert job.result(300) == children
            status = job.status()
            found[str(children)] = (status.finished_at - status.enqueued_at).total_seconds()
            found["resumes"] = max(found.get("resumes", 0), stopwatch.shared.counts[0] - 1)
    return found


def resume():
    """The store's requests and the time for a resumed job to pass 1,000 finished steps."""
    found = {}
    with Link(stopwatch.URL, None if stopwatch.URL.startswith("sqlite") else 0) as link:
        app = tarry.App(link.url)

        @app.task
        def long() -> None:
            requests, start = link.requests, time.monotonic()
            for number in range(1000):
                tarry.current().step(f"step {number}", int, number)
            found.update(requests=link.requests - requests, ms=1000 * (time.monotonic() - start))
            tarry.current().receive("go")

        job = long.enqueue()
        drain(app)
        job.signal("go")
        time.sleep(0.5)  # so that the signal's notification has been sent
        drain(app, raise_errors=True)
    return found


def orders(name):
    library, count = _library(name), ORDERS[name]
    library.fill_orders(count)
    with Workers(library.WORKERS):
        return count / drain_seconds(count, lambda: library.have_succeeded(count), limit=120)


def compare(rounds):
    rates = {name: [] for name in ORDERS}
    for name in list(ORDERS) * rounds:
        rates[name].append(trial(orders, "postgres", name))
    for name, own in rates.items():
        ratio = statistics.median(a / b for a, b in zip(rates["tarry"], own, strict=True))
        values = {"rate": statistics.median(own), "ratio": ratio}
        figures.put("postgres", {f"durable.orders.{name}.{k}": v for k, v in values.items()})
        if name != "tarry":
            figures.record(f"durable.signal.{name}", "postgres", signal, name)


ROWS = {
    "Idle worker with no jobs: share of a core": ("idle.empty_cpu", ".1%"),
    f"With {WAITING:,} suspended workflows": ("idle.cpu", ".1%"),
    "Idle worker with no jobs: RSS in MiB": ("idle.empty_memory", ".0f"),
    f"With {WAITING:,} suspended workflows ": ("idle.memory", ".0f"),
    "From a signal to the next line: p50 in ms": ("signal.tarry.p50", ".1f"),
    "p90 in ms": ("signal.tarry.p90", ".1f"),
    "`gather` of 1,000 children, seconds": ("gather.1000", ".2f"),
    "Of 10,000": ("gather.10000", ".2f"),
    "Of 100,000": ("gather.100000", ".2f"),
    "Times that the parent resumes": ("gather.resumes", ".0f"),
    "Passing 1,000 finished steps: requests": ("resume.requests", ".0f"),
    "Milliseconds": ("resume.ms", ".0f"),
    "Orders a second": ("orders.tarry.rate", ",.0f"),
}


def main():
    parser = parser_with_stores(__doc__)
    parts = ["idle", "signal", "gather", "resume", "orders"]
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    args = parser.parse_args()
    for store in args.stores:
        for part in (idle, gather, resume):
            if part.__name__ in args.only:
                figures.record(f"durable.{part.__name__}", store, part)
        if "signal" in args.only:
            figures.record("durable.signal.tarry", store, signal, "tarry")
        if "orders" in args.only and store == "postgres":
            compare(rounds=3)
        elif "orders" in args.only:
            figures.put(store, {"durable.orders.tarry.rate": trial(orders, store, "tarry")})
    figures.forget("durable.resume.requests", "sqlite")  # it has no network
    rows = [
        (t.strip(), *(show(f"durable.{k}", s, f) for s in STORES)) for t, (k, f) in ROWS.items()
    ]
    print(table(("", *STORES), rows), end="\n\n")
    columns = {"orders.{}.rate": ",.0f", "orders.{}.ratio": ".1f", "signal.{}.p50": ".1f"}
    rows = [
        (name, *(show(f"durable.{key.format(name)}", "postgres", f) for key, f in columns.items()))
        for name in ORDERS
    ]
    print(table(("On PostgreSQL", "Orders a second", "tarry's over it", "Signal p50, ms"), rows))
    figures.exit_if_failed()


if __name__ == "__main__":
    main()

"""Single enqueues of unique and limited jobs, beside plain ones."""

import contextlib
import itertools
import time

import tarry
from benchmarks import figures, kinds
from benchmarks.drains import LOADS
from benchmarks.harness import table
from benchmarks.link import Link
from benchmarks.loads import cell
from benchmarks.servers import STORES, chosen_stores
from benchmarks.stopwatch import URL

NAMES = ("plain", "unique", "rate", "keyed_limit", "hot_limit")
DELAYS = (0, 2, 20)  # ms
SECONDS = 1.5


def _rates(url):
    """The kinds take turns call by call, so that they share the machine's noise."""
    with contextlib.closing(tarry.App(url)) as app:
        tasks = {name: kinds.empty_task(app, name) for name in NAMES}
        for task in tasks.values():
            task.enqueue(0, 0)
        spent = dict.fromkeys(NAMES, 0.0)
        for number in itertools.count(1):
            for name, task in tasks.items():
                start = time.perf_counter()
                task.enqueue(number, number % kinds.TENANTS)
                spent[name] += time.perf_counter() - start
            if sum(spent.values()) > SECONDS:
                break
        if sum(app.counts()["default"].values()) != (number + 1) * len(NAMES):
            raise AssertionError("a call stored no job")
        return {name: number / seconds for name, seconds in spent.items()}


def measure(delay):
    with Link(URL, delay or None) as link:
        rates = _rates(link.url)
    shares = {f"{name}.share": rates[name] / rates["plain"] for name in NAMES[1:]}
    return {f"{name}.rate": rate for name, rate in rates.items()} | shares


def _delays(store):
    return DELAYS[:1] if store == "sqlite" else DELAYS


def main():
    for store in chosen_stores(__doc__):
        for delay in _delays(store):
            figures.record(f"enqueues.{delay}", store, measure, delay)
    rows = [
        (store, f"{delay} ms", *(cell(f"enqueues.{delay}.{name}", store) for name in NAMES))
        for store in STORES
        for delay in _delays(store)
    ]
    print(table(("Store", "Delay", *(LOADS[name].title for name in NAMES)), rows))
    figures.exit_if_failed()


if __name__ == "__main__":
    main()

"""The loads again, with a delay added to each round trip between the worker and the store."""

from benchmarks import figures
from benchmarks.drains import LOADS
from benchmarks.harness import table
from benchmarks.loads import cell, compare, parse
from benchmarks.servers import NETWORK_STORES

DELAYS = (2, 20)  # ms
NAMES = [name for name in LOADS if name not in ("steps_100", "queues", "beside_timeout")]


def main():
    args = parse(__doc__, NAMES, NETWORK_STORES, seconds=1.5)
    for store in args.stores:
        for delay in DELAYS:
            compare(f"network.{delay}", store, args.only, args.seconds, delay)
    columns = [(delay, store) for delay in DELAYS for store in NETWORK_STORES]
    rows = [
        (LOADS[name].title, *(cell(f"network.{delay}.{name}", store) for delay, store in columns))
        for name in NAMES
    ]
    for name, title in (
        ("steps", "Five steps: requests a job"),
        ("chain", "Chain: requests a link"),
    ):
        counts = (figures.show(f"network.{d}.{name}.requests", s, ".1f") for d, s in columns)
        rows.append((title, *counts))
    headings = (f"{store}, {delay} ms" for delay, store in columns)
    print(table(("Jobs a second (share of plain)", *headings), rows))
    figures.exit_if_failed()


if __name__ == "__main__":
    main()

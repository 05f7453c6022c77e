"""Jobs that use one feature each, beside plain jobs."""

import statistics

from benchmarks import figures
from benchmarks.drains import LOADS, drain
from benchmarks.figures import show
from benchmarks.harness import table
from benchmarks.servers import STORES, parser_with_stores


def parse(description, names, stores, seconds):
    parser = parser_with_stores(description, stores)
    parser.add_argument("--only", nargs="+", default=names, choices=names, metavar="LOAD")
    parser.add_argument("--seconds", type=float, default=seconds, help="the longest drain")
    return parser.parse_args()


def compare(part, store, names, seconds, delay=None):
    """Record each load, and its share of the median of the plain drains in the same run."""

    def rate(name):
        figures.record(f"{part}.{name}", store, drain, name, seconds, delay)
        return figures.get(f"{part}.{name}.rate", store)

    plain_rates, rates = [rate("plain")], {}
    for name in (name for name in names if name != "plain"):
        rates[name] = rate(name)
        # With a delay, it is the delay and not this machine's noise that sets the rate.
        if not delay and len(rates) % 6 == 0:
            plain_rates.append(rate("plain"))
    if all(plain_rates):
        plain = statistics.median(plain_rates)
        shares = {f"{part}.{name}.share": value / plain for name, value in rates.items() if value}
        figures.put(store, {f"{part}.plain.rate": plain, **shares})


def cell(load, store):
    share = figures.get(f"{load}.share", store)
    suffix = f" ({share:.{0 if share >= 0.1 else 1}%})" if share else ""
    return show(f"{load}.rate", store) + suffix


def main():
    args = parse(__doc__, list(LOADS), STORES, seconds=2)
    for store in args.stores:
        compare("loads", store, args.only, args.seconds)
    rows = [
        (load.title, *(cell(f"loads.{name}", store) for store in STORES))
        for name, load in LOADS.items()
    ]
    for title, key in (("PSS in MiB", "pss"), ("processes", "processes")):
        rows.append((f"Timeout: {title}", *(show(f"loads.timeout.{key}", s) for s in STORES)))
    print(table(("Jobs a second (share of plain)", *STORES), rows))
    figures.exit_if_failed()


if __name__ == "__main__":
    main()

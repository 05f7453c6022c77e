"""Jobs that use one feature each, beside plain jobs."""

import statistics
from functools import partial

from benchmarks import figures
from benchmarks.drains import LOADS, drain
from benchmarks.figures import show
from benchmarks.harness import table
from benchmarks.servers import STORES, parser_with_stores
from benchmarks.trial import trial


def options(description, names, stores, seconds):
    parser = parser_with_stores(description, stores)
    parser.add_argument("--only", nargs="+", default=names, choices=names, metavar="LOAD")
    parser.add_argument("--seconds", type=float, default=seconds, help="the length of a drain")
    return parser


def compare(prefix, store, names, measure, plain_every):
    """Record each load, and its share of the median of the plain drains between the loads."""
    others = [name for name in names if name != "plain"]
    plain_rates = []
    for place, name in enumerate(others or [None]):
        if place % plain_every == 0:
            figures.record(f"{prefix}.plain", store, partial(measure, "plain"))
            plain_rates.append(figures.get(f"{prefix}.plain.rate", store))
        if name:
            figures.record(f"{prefix}.{name}", store, partial(measure, name))
    if all(plain_rates):
        plain = statistics.median(plain_rates)
        figures.put(store, {f"{prefix}.plain.rate": plain})
        for name in others:
            if rate := figures.get(f"{prefix}.{name}.rate", store):
                figures.put(store, {f"{prefix}.{name}.share": rate / plain})


def cell(load, store):
    share = figures.get(f"{load}.share", store)
    suffix = f" ({share:.{0 if share >= 0.1 else 1}%})" if share else ""
    return show(f"{load}.rate", store) + suffix


def main():
    args = options(__doc__, list(LOADS), STORES, seconds=2).parse_args()
    for store in args.stores:

        def measure(name, store=store):
            return trial(drain, store, name, args.seconds)

        compare("loads", store, args.only, measure, plain_every=5)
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

"""Print each target beside the stored figure. The README's table is made here too."""

import re
from typing import NamedTuple

from benchmarks.figures import saved
from benchmarks.harness import table
from benchmarks.servers import NETWORK_STORES, STORES, TITLES

PEERS = {"sqlite": "Huey", "postgres": "PgQueuer", "redis": "Taskiq", "mysql": "Celery"}
_TRAILING_ZEROS = re.compile(r"\.0+(?!\d)")


class Target(NamedTuple):
    title: str
    figures: list[str]  # the worst of them counts
    bounds: dict[str, float]  # by store
    form: str
    is_ceiling: bool = False


def _share(title, least, *names, stores=STORES):
    shares = [f"{name}.share" for name in names]
    return Target(f"{title}, of plain", shares, dict.fromkeys(stores, least), "{:.1%}")


def _ceiling(title, most, *names, stores=NETWORK_STORES, form="{:,.1f}"):
    return Target(title, list(names), dict.fromkeys(stores, most), form, is_ceiling=True)


def _enqueues(*delays):
    names = ("unique", "rate", "keyed_limit", "hot_limit")
    return [f"enqueues.{delay}.{name}" for delay in delays for name in names]


TARGETS = [
    Target(
        "Plain, over Huey, PgQueuer, Taskiq and Celery", ["queues.tarry.ratio"],
        {"sqlite": 12, "postgres": 2, "redis": 5, "mysql": 35}, "{:.1f}x",
    ),
    *(
        Target(f"{title}, over Celery", [f"celery_projects.{name}.ratio"], {"redis": least},
               "{:.1f}x" if least > 1 else "{:.2f}x")
        for title, name, least in (
            ("Drain of Celery tasks with acks_late", "drain_late", 6),
            ("Drain of Celery tasks by default", "drain", 2),
            ("Chord of 1,000 with acks_late", "chord_late", 3),
            ("Calls of delay()", "delay", 1 / 1.1),
        )
    ),
    _share("Progress", 0.5, "loads.progress"),
    _share("Unique", 0.4, "loads.unique"),
    _share("Rate", 0.4, "loads.rate"),
    _share("Keyed limit", 0.25, "loads.keyed_limit"),
    _share("Hot limit", 0.12, "loads.hot_limit"),
    _share("Timeout", 0.3, "loads.timeout"),
    _ceiling("Timeout, PSS in MiB", 250, "loads.timeout.pss", stores=STORES, form="{:.0f}"),
    _share("Beside a long timed job", 0.5, "loads.beside_timeout"),
    Target("Five steps, over Absurd", ["workflows.steps.ratio"], {"postgres": 5}, "{:.1f}x"),
    _share("Five steps", 0.03, "loads.steps", stores=["sqlite", "redis", "mysql"]),
    Target("Orders, over Absurd and DBOS", ["durable.orders.absurd.ratio",
           "durable.orders.dbos.ratio"], {"postgres": 3}, "{:.1f}x"),
    _ceiling("From a signal to the next line, p50 in ms", 15, "durable.signal.tarry.p50",
             stores=["sqlite", "postgres", "redis"]),
    _share("Fair, 10,000 tenants", 0.4, "sharing.fair"),
    _ceiling("A tenant's wait behind 100,000 jobs of 50 ms, in ms", 200, "sharing.turns.wait",
             stores=STORES, form="{:.0f}"),
    Target("Slots that a lone tenant keeps busy", ["sharing.turns.busy"],
           dict.fromkeys(STORES, 0.9), "{:.0%}"),
    _share("Ordered", 0.25, "sharing.ordered"),
    _ceiling("Inversions", 0, "sharing.faults.inversions", stores=STORES, form="{:.0f}"),
    _share("Bulk", 0.5, "sharing.bulk"),
    _ceiling("A lone item's start after its wait, in ms", 200, "sharing.bulk.late", stores=STORES,
             form="{:.0f}"),
    _ceiling("Until a changed limit takes effect, in ms", 2000, "sharing.change.ms", stores=STORES,
             form="{:.0f}"),
    _share("Batch", 0.6, "loads.batch"),
    _share("Batch, delayed", 0.6, "network.2.batch", "network.20.batch", stores=NETWORK_STORES),
    _ceiling("Requests a link of a chain", 3, "network.2.chain.requests"),
    _share("500 queues", 0.3, "loads.queues"),
    _ceiling("Requests that 500 queues add to a poll, page or scrape", 0, "traffic.queues.added",
             form="{:.0f}"),
    _share("Enqueue of a unique or limited job", 0.6, *_enqueues(0)),
    _share("Such an enqueue, delayed", 0.6, *_enqueues(2, 20), stores=NETWORK_STORES),
    _ceiling("Requests to cancel or replay 1,000 jobs", 50, "traffic.bulk.cancel_requests",
             "traffic.bulk.replay_requests"),
    _ceiling("Bytes of 1,000 steps, over 100 steps", 11, "traffic.payload.growth", form="{:.1f}x"),
    _ceiling("Times that 100 steps move the argument", 1.1, "traffic.payload.copies"),
    _ceiling("Connections with four times the threads", 1.25, "traffic.connections.growth",
             form="{:.2f}x"),
    _ceiling("Pickup, over Taskiq's", 1.3, "queues.tarry.pickup_ratio", stores=["redis"],
             form="{:.2f}x"),
    _ceiling("Seconds to copy 1,000,000 jobs from SQLite", 120, "moving.copy.seconds",
             stores=["postgres"], form="{:.0f}"),
    _ceiling("MiB to copy them", 200, "moving.copy.mib", stores=["postgres"], form="{:.0f}"),
    _ceiling("`import tarry` in ms, before any store is chosen", 100, "imports.milliseconds",
             stores=["any"], form="{:.0f}"),
]  # fmt: skip


def _verdict(target, store, figures):
    key = "any" if "any" in target.bounds else store
    if key not in target.bounds:
        return "-"
    values = [figures.get(name, {}).get(key) for name in target.figures]
    if None in values:
        return "not measured"
    worst, bound = (max if target.is_ceiling else min)(values), target.bounds[key]
    met = worst <= bound if target.is_ceiling else worst >= bound
    return f"{target.form.format(worst)}, {'met' if met else '**missed**'}"


def _goal(target):
    bounds = (target.form.format(bound) for bound in dict.fromkeys(target.bounds.values()))
    return f"{'≤' if target.is_ceiling else '≥'} {_TRAILING_ZEROS.sub('', ', '.join(bounds))}"


def targets(figures):
    rows = [
        (t.title, _goal(t), *(_verdict(t, store, figures) for store in STORES)) for t in TARGETS
    ]
    return table(("Figure", "Target", *STORES), rows) + "\n"


def headline(figures):
    """None until every figure has been measured."""
    rows = []
    for store in STORES:
        names = ("queues.tarry.ratio", "loads.plain.rate", "loads.timeout.rate", "loads.steps.rate")
        ratio, *rates = values = [figures.get(name, {}).get(store) for name in names]
        if None in values:
            return None
        plain, *others = (f"{float(f'{rate:.2g}'):,.0f}" for rate in rates)
        compared = f"{ratio:.{0 if ratio >= 10 else 1}f}x {PEERS[store]}"
        rows.append((TITLES[store], plain, *others, compared))
    header = ("Jobs a second", "No-op", "With a timeout", "Five steps", "No-op, compared with")
    return table(header, rows) + "\n"


if __name__ == "__main__":
    print(targets(saved()))

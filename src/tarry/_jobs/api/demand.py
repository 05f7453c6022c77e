"""How many jobs could use a worker's slot now. It is read from the store, with no worker's help."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from tarry._core.paging import records
from tarry._guards import overview as guards
from tarry._jobs.api import holders
from tarry._jobs.api.overview import Overview
from tarry._jobs.features import breakers, catalog, limit_rules, unknown_tasks
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Line, State

_MOST_LIMITERS = 20_000  # the timers stand for any others
_MOST_LINES = 500


def demand(engine: Engine, summary: Overview, due_ticks: Iterable[str]) -> dict[str, int]:
    """By queue. `due_ticks` has the queue of each schedule that needs a worker to fire it."""
    found = Counter(due_ticks)
    for queue in summary.queues:
        found[queue.name] += queue.counts[State.READY] + (queue.broker or 0)
    if summary.total(State.WAITING):
        found.update(_by_queue(engine, Counter(dict(_startable(engine, summary.now)))))
        # A timer can make any waiting job ready, and only workers fire timers.
        if engine.timers.are_late():
            found |= Counter(queue.name for queue in summary.queues if queue.counts[State.WAITING])
    for queue in summary.queues:
        found[queue.name] = queue.counts[State.RUNNING] + (0 if queue.paused else found[queue.name])
    return dict(sorted(found.items()))


def _startable(engine: Engine, now: float) -> Iterator[tuple[str, int]]:
    """Yield wait queues, each with the number of its jobs that need a worker."""
    store = engine.core.store
    for prefix in limit_rules.PREFIXES:
        for record in islice(records(store, prefix), _MOST_LIMITERS):
            limiter = holders.decode_limiter(record.value)
            # Of a rate, what it starts in one period. So the number does not swing with its window.
            room = limiter.size if limiter.period else limiter.available(now) - limiter.reserved
            yield record.key, min(limiter.waiting, room)
    refused = breakers.waiting(store)
    known = catalog.read(engine, refused)
    for task, count in refused.items():
        name = known[task].breaker if task in known else None
        status = guards.breaker(engine.core, name) if name else None
        state = status.state if status else "closed"
        yield f"refused/{task}", {"closed": count, "half_open": 1, "open": 0}[state]
    for task in unknown_tasks.waiting(store):  # the next worker may have newer code
        yield f"unknown/{task}", 1


def _by_queue(engine: Engine, counts: Counter[str]) -> Counter[str]:
    """The jobs of a wait queue count for the queue of its first job."""
    store, found = engine.core.store, Counter[str]()
    if not (largest := (+counts).most_common(_MOST_LINES)):
        return found
    fronts = store.fronts([Line(name) for name, _ in largest])
    rows = store.get([front.id for front in fronts if front], payloads=False)
    scale = (+counts).total() / sum(count for _, count in largest)  # they stand for the rest
    for (_, count), front in zip(largest, fronts, strict=True):
        if front and front.id in rows:
            found[rows[front.id].queue] += count
    return Counter({queue: round(count * scale) for queue, count in found.items()})

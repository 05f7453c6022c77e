"""Looking at the first job of a queue or a wait queue, and reading fair jobs' turns as times."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from tarry._jobs.model.key_paths import digest_of
from tarry._stores.contract import Front, Line, PollResult, Store

# Only fair jobs have this `min_format`. So a claim can leave them out, and serve the others.
FAIR_FORMAT = 3
# A fair job's due time is a turn in this range, or below it if the job comes from a wait queue.
# Real times are above it.
FIRST_TURN, TURNS_END = 1.0, 2.0**26


class Peek(NamedTuple):
    """What was seen of a line just before a transaction. Nothing of it is locked."""

    front: Front | None = None
    record: bytes | None = None  # under `line_key`; it was read before the front


def fair_line(queue: str, priority: int) -> Line:
    return Line(queue, FAIR_FORMAT, priority, FIRST_TURN)


@lru_cache(4096)
def line_key(line: Line) -> str:
    return f"line/{digest_of(line.name, line.min_format, line.priority)}"


def peek(store: Store, lines: Collection[Line]) -> dict[Line, Peek]:
    if not lines:
        return {}
    keys = [line_key(line) for line in lines if line.priority is not None]
    records = store.read(keys) if keys else {}
    fronts = zip(lines, store.fronts(list(lines)), strict=True)
    return {line: Peek(front, records.get(line_key(line))) for line, front in fronts}


def poll(store: Store) -> PollResult:
    """`Store.poll`. Where a queue's first job has a turn, it gives the time of its enqueue."""
    polled = store.poll()
    if fair := [queue for queue, due in polled.ready.items() if due < TURNS_END]:
        fronts = store.fronts([Line(queue, FAIR_FORMAT) for queue in fair])
        rows = store.get([front.id for front in fronts if front], payloads=False)
        for queue, front in zip(fair, fronts, strict=True):
            row = rows.get(front.id) if front else None
            polled.ready[queue] = row.enqueued_at if row else polled.now
    return polled

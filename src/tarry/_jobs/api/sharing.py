"""For operators: the fair keys with the largest backlogs, and the ordered keys that are blocked."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

import msgspec

from tarry._core.paging import records
from tarry._jobs.features import fair, ordered
from tarry._jobs.features.fair import KeyTurns
from tarry._jobs.features.ordered import OrderMetadata, Positions
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.status import status_of
from tarry._stores.contract import State

_MOST_FAIR_KEYS = 100_000
_MOST_BLOCKED_KEYS = 1000


@dataclass(frozen=True, slots=True)
class Backlog:
    """`jobs` is an estimate of the key's jobs that are ready, or that a limit blocks."""

    key: str
    queue: str
    weight: float
    jobs: int


@dataclass(frozen=True, slots=True)
class BlockedKey:
    """The first job of an ordered key, which is not about to run, and how many wait for it."""

    order: str
    key: str
    waiting: int
    job_id: str
    task: str
    state: State
    reason: str


def backlogs(engine: Engine, limit: int) -> list[Backlog]:
    store, decode = engine.core.store, msgspec.json.Decoder(KeyTurns).decode
    found = [decode(r.value) for r in islice(records(store, fair.PREFIX), _MOST_FAIR_KEYS)]
    lines = list({own.line for own in found})
    fronts = dict(zip(lines, store.fronts(lines), strict=True))
    jobs, weights = Counter[tuple[str, str]](), {}
    for own in found:
        if own.label and (first := fair.turn_of(fronts[own.line], own.line)) is not None:
            jobs[own.label, own.queue] += fair.backlog(own, first)
            weights[own.label, own.queue] = own.weight
    return [Backlog(*key, weights[key], count) for key, count in jobs.most_common(limit) if count]


def blocked_keys(engine: Engine, limit: int) -> list[BlockedKey]:
    store = engine.core.store
    listed = store.scan(ordered.BLOCKED, _MOST_BLOCKED_KEYS)
    keys = {r.value.decode(): ordered.PREFIX + r.key.removeprefix(ordered.BLOCKED) for r in listed}
    stored, found = store.read(keys.values()) if keys else {}, []
    for row in (store.get(keys, payloads=False) if keys else {}).values():
        title = JobMetadata.load(row.metadata).of(OrderMetadata).title
        if title and keys[row.id] in stored and row.state not in (State.READY, State.RUNNING):
            status = status_of(engine, msgspec.structs.replace(row, result=None))
            error = status.errors and f"{status.errors[-1].type}: {status.errors[-1].message}"[:200]
            waiting = msgspec.json.decode(stored[keys[row.id]], type=Positions).count() - 1
            reason = status.reason or error or "it has a delay"
            found.append(BlockedKey(*title, waiting, row.id, row.task, row.state, reason))
    return sorted(found, key=lambda blocked: -blocked.waiting)[:limit]

"""Giving the jobs without a fair key their turns, as if they had one key of weight 1.

They are stored as if no job were fair, so the store puts fair jobs first. Each worker counts the
rounds of turns that it has claimed, and then claims one of the other jobs for each round.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tarry._jobs.model.metadata import fair_share
from tarry._jobs.state.lines import FAIR_FORMAT
from tarry._jobs.state.queues import PAUSED
from tarry._stores.contract import Claimed, ClaimRequest, Line, Store

_LEAST_CREDIT = 1 / 10_000  # for each fair job, or a stream of new keys would never end a round
_MOST_KEYS = 100_000
_LOOK_EVERY = 0.25  # while there are no jobs without a key; to look delays a claim by a round trip


@dataclass(slots=True)
class _Rounds:
    credit: float = 0  # how many jobs without a key may be claimed now
    now: float = 0
    look_at: float = 0
    reached: dict[str, float] = field(default_factory=dict)  # by key

    def may_claim(self, now: float) -> bool:
        if now < self.look_at:
            self.credit = 1
        return self.credit >= 1 and now >= self.look_at


class KeylessTurns:
    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock  # without it, it looks at each claim
        self._queues: dict[str, _Rounds] = {}  # those in which fair jobs have been seen

    def on_new_job(self, queue: str) -> None:
        if own := self._queues.get(queue):
            own.look_at = 0

    def requests(self, store: Store, counts: dict[str, int]) -> list[ClaimRequest]:
        requests = [ClaimRequest(queue, count, PAUSED + queue) for queue, count in counts.items()]
        now = self._clock() if self._clock else 0
        due = [r for r in requests if (own := self._queues.get(r.queue)) and own.may_claim(now)]
        formats = range(1, FAIR_FORMAT + 1)
        fronts = store.fronts([Line(r.queue, f) for r in due for f in formats]) if due else []
        for place, request in enumerate(due):
            *others, fair = fronts[place * FAIR_FORMAT : (place + 1) * FAIR_FORMAT]
            own = self._queues[request.queue]
            if fair is None:
                del self._queues[request.queue]
            elif any(front and front.priority >= fair.priority for front in others):
                request.limit, request.max_format = (
                    min(request.limit, int(own.credit)),
                    FAIR_FORMAT - 1,
                )
                own.credit -= request.limit
            else:
                own.credit = 1  # nothing is gained by having been idle
                own.look_at = now + _LOOK_EVERY if self._clock else 0
        return requests

    def claimed(self, jobs: Sequence[Claimed]) -> None:
        for job in [job for job in jobs if job.metadata]:
            if (share := fair_share(job.metadata)) is None:
                continue
            own = self._queues.get(job.queue) or self._queues.setdefault(job.queue, _Rounds())
            if len(own.reached) > _MOST_KEYS:
                own.reached.clear()
            began = max(own.reached.get(share.key, 0), own.now - 1)
            own.reached[share.key] = reached = began + 1 / share.weight
            # A key of low weight is far ahead after one job, and must not count for many rounds.
            now = max(own.now, min(reached, began + 1))
            own.credit, own.now = own.credit + max(now - own.now, _LEAST_CREDIT), now

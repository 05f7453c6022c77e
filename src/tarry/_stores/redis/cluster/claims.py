"""`claim_many`: look at the heads of all partitions, and claim from those whose jobs are first."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from msgspec.structs import replace

from tarry._errors import StoreUnavailable
from tarry._stores.contract import Claimed, ClaimRequest
from tarry._stores.redis.cluster import heads
from tarry._stores.redis.cluster.heads import Head
from tarry._stores.redis.cluster.partitions import Partitions

_ROUNDS = 8


def claim(partitions: Partitions, requests: Sequence[ClaimRequest], token: str) -> list[Claimed]:
    claimed: dict[str, list[Claimed]] = {request.queue: [] for request in requests}
    try:
        # Another worker may take the same jobs first. A short answer would say that none are left.
        for _ in range(_ROUNDS):
            plans = list(zip(requests, heads.of_queues(partitions, requests), strict=True))
            if not (requests := _claim_planned(partitions, plans, token, claimed)):
                break
    except StoreUnavailable:
        if not any(claimed.values()):
            raise
    return [job for jobs in claimed.values() for job in jobs]


def _claim_planned(
    partitions: Partitions,
    plans: list[tuple[ClaimRequest, list[Head]]],
    token: str,
    claimed: dict[str, list[Claimed]],
) -> list[ClaimRequest]:
    """Add to `claimed`. Return the requests that got less than was planned, with what they lack."""
    shares = defaultdict[int, Counter[int]](Counter)
    for place, (_, plan) in enumerate(plans):
        for head in plan:
            shares[head.partition][place] += head.jobs
    got = defaultdict[tuple[int, str], deque[Claimed]](deque)
    again = []
    try:
        for index, counts in shares.items():
            own = [replace(plans[place][0], limit=count) for place, count in counts.items()]
            for job in partitions.all[index].claim_many(own, token):
                got[index, job.queue].append(job)
    finally:
        for request, plan in plans:
            jobs = claimed[request.queue]
            before = len(jobs)
            for head in plan:
                some = got[head.partition, request.queue]
                jobs += [some.popleft() for _ in range(min(head.jobs, len(some)))]
            if (count := len(jobs) - before) < sum(head.jobs for head in plan):
                again.append(replace(request, limit=request.limit - count))
    return again

"""Live owners stay within each limit, and every key comes free again."""

import itertools

from tests.chaos.history import grouped
from tests.chaos.settings import CONCURRENCY, DRIFT, PERIOD, RATE


def _by_tenant(history, task):
    return grouped(history.runs_by_task[task], lambda run: run.facts["tenant"]).items()


def concurrency(history):
    for tenant, runs in _by_tenant(history, "limited"):
        inside = []  # until when each run is certainly both running and the owner
        for run in sorted(runs, key=lambda run: run.start):
            lease_end = history.lease_end(run.claim)
            if run.start < lease_end:
                inside = [until for until in inside if until > run.start]
                inside.append(min(run.end or run.start, lease_end))
                if len(inside) >= CONCURRENCY:
                    over = len(inside) > CONCURRENCY
                    yield over and f"{tenant} had {len(inside)} at once when {run.name} started"


def rate(history):
    """A run was let in at some time between the request for its claim and its start."""
    for tenant, runs in _by_tenant(history, "rated"):
        for first in runs:
            since = first.claim["asked"]
            until = since + PERIOD - DRIFT
            count = sum(since <= run.claim["asked"] and run.start < until for run in runs)
            yield count > RATE and f"{tenant} had {count} starts in a period, from {first.name}"


def unique(history):
    """A job certainly holds its key from its enqueue or first run until its last run ends."""
    acked = {ack["jobs"][0]: ack["time"] for ack in reversed(history.acks.values()) if ack["jobs"]}
    spans = []
    for run in history.runs_by_task["unique_job"]:
        if run is history.winner(run.job) and run.done:
            since = min(other.start for other in history.runs_of[run.job])
            since = min(since, acked.get(run.job, since))
            spans.append((run.facts["key"], since, run.done, run.job))
    for (key, _, until, job), (other_key, since, _, other) in itertools.pairwise(sorted(spans)):
        if key == other_key:
            yield since < until and f"jobs {job} and {other} both had the key {key}"


def freed(history):
    for e in history.events["free_slots"]:
        yield e["free"] < CONCURRENCY and f"{e['tenant']} has only {e['free']} free slots"
    for key, tries in grouped(history.events["key"], lambda e: e["key"]).items():
        yield not tries[0]["free"] and f"the unique key {key} is still held"

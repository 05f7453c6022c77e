"""Ordered jobs keep their order, and groups fit their size."""

import itertools

from tests.chaos.history import grouped
from tests.chaos.settings import GROUP_SIZE


def ordered(history):
    """A job is not claimed before the run that ended the job before it is over."""
    for request in history.requests_of("events"):
        jobs = [stored["job"] for stored in history.jobs_of[request["request"]]]
        for job, later in itertools.pairwise(jobs):
            if (run := history.winner(job)) and run.end:
                early = any(claim["time"] < run.end for claim in history.claims_of[later])
                yield early and f"job {later} was claimed before job {job} had ended"


def groups(history):
    for name, runs in grouped(history.runs_by_task["item"], lambda r: r.facts["group"]).items():
        yield len(runs) > GROUP_SIZE and f"the group {name} had {len(runs)} items"

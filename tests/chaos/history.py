"""The journal, arranged for the checks.

The journalled claims and heartbeats show who owned a job, and when. Each of them took effect at
some time between its request ("asked") and its reply ("time"). The checks report only what holds
for every such time, so a slow machine causes no false alarm.
"""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field

from tarry._jobs.features.workflows import signals
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.model.metadata import JobMetadata
from tests.chaos.settings import DRIFT, LEASE


@dataclass(slots=True)
class Run:
    name: str
    job: str
    task: str
    pid: int
    facts: dict
    claim: dict
    start: float
    end: float | None = None  # None if it was killed
    error: str | None = None
    writes: list = field(default_factory=list)

    @property
    def done(self):
        """The earliest time at which its job can have ended by this run."""
        return next((w["time"] for w in self.writes if w["kind"] == "completion"), self.end)


def final_state(status):
    """What the checks need to know of a stored job."""
    return {
        "job": status.id,
        "task": status.task,
        "request": status.owner,
        "state": status.state,
        "result": status.result,
        "progress": status.progress and status.progress.message,
        "errors": [(error.type, error.message) for error in status.errors],
    }


def final_timeline(job):
    """What the checks need to know of an order's steps."""
    steps = job.steps()
    finished = [step for step in steps if step.state == "succeeded"]
    return {
        "charge": next((step.value for step in finished if step.name == "charge"), None),
        "signals": [step.value for step in finished if step.kind == "receive"],
        "kept": signals.pending(JobMetadata.load(job._row().metadata).of(WorkflowMetadata)),
        "children": [job_id for step in steps for job_id in step.job_ids],
    }


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def is_before(claim, other):
    return claim["time"] < other["asked"]


class History:
    def __init__(self, events):
        self.events = events = defaultdict(list, events)
        self.stored = {e["job"]: e for e in events["stored"]}
        self.requests = {e["request"]: e for e in events["request"]}
        self.acks = {e["request"]: e for e in events["ack"]}
        self.jobs_of = grouped(sorted(self.stored.values(), key=_id), lambda e: e["request"])
        self.claims_of = defaultdict(list)
        claims = {}
        for claim in events["claim"] + events["gather"]:  # a group's leader claims its other items
            for job in claim["jobs"]:
                self.claims_of[job].append(claim)
                claims[claim["token"], job] = claim
        self.runs = {
            e["run"]: Run(
                e["run"], e["job"], e["task"], e["pid"], e["facts"], claims[e["token"], e["job"]],
                e["time"],
            )
            for e in events["start"]
        }  # fmt: skip
        for e in events["end"]:
            self.runs[e["run"]].end, self.runs[e["run"]].error = e["time"], e["error"]
        for e in events["write"]:
            self.runs[e["run"]].writes.append(e)
        self.runs_of = grouped(self.runs.values(), lambda run: run.job)
        self.runs_by_task = grouped(self.runs.values(), lambda run: run.task)
        beats = grouped(events["heartbeat"], lambda e: e["pid"])
        self._leases = {pid: _lease_spans(own) for pid, own in beats.items()}

    def requests_of(self, kind):
        return [request for request in self.requests.values() if request["kind"] == kind]

    def lease_end(self, claim):
        """The first time at which this claim's worker may have been without its lease."""
        leases = self._leases.get(claim["pid"], [])
        place = bisect.bisect(leases, [claim["asked"], math.inf])
        return max(leases[place - 1][1], claim["asked"]) if place else claim["asked"]

    def is_stale(self, run, time):
        """Whether by then the run's job had certainly been claimed again."""
        return any(is_before(run.claim, c) and c["time"] < time for c in self.claims_of[run.job])

    def winner(self, job):
        """The run of this job that the store names as having succeeded or failed it, if any."""
        stored = self.stored.get(job)
        if stored and stored["state"] == "succeeded":
            run = self.runs.get(stored["result"])
        elif stored and stored["state"] == "failed":
            run = self.runs.get(stored["errors"][-1][1])
        else:
            return None
        return run if run and run.job == job else None

    def upstream(self):
        """The upstream jobs of each dependant, as its producer asked for them."""
        after = {}
        for request in self.requests_of("chain"):
            ack, stored = self.acks.get(request["request"]), self.jobs_of[request["request"]]
            jobs = ack["jobs"] if ack else list(map(_id, stored))
            after |= {job: [jobs[place]] for place, job in enumerate(jobs[1:])}
        for request in self.requests_of("join"):
            after |= {_id(job): request["after"] for job in self.jobs_of[request["request"]]}
        return after


def _id(stored):
    return stored["job"]


def _lease_spans(beats):
    """The spans in which a worker certainly had its lease."""
    spans = []
    for beat in beats:
        until = beat["asked"] + LEASE - DRIFT
        if spans and beat["time"] < spans[-1][1]:
            spans[-1][1] = until
        elif beat["time"] < until:
            spans.append([beat["time"], until])
    return spans

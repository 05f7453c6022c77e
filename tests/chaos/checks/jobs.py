"""Nothing is lost, invented, repeated without a reason or started early."""

import itertools

from tests.chaos.checks import workflows
from tests.chaos.checks.flows import CALLBACKS
from tests.chaos.history import grouped, is_before
from tests.chaos.settings import DRIFT, MAX_CRASHES


def acknowledged(history):
    for ack in history.acks.values():
        for job in ack["jobs"]:
            yield job not in history.stored and f"job {job} was acknowledged and is gone"
    for job in history.runs_of.keys() - history.stored.keys():
        if history.runs_of[job]:
            yield f"job {job} ran and is gone"


def atomic(history):
    for name, request in history.requests.items():
        ack, size = history.acks.get(name), request["size"]
        allowed = {0, size} if ack is None else {0} if ack["duplicate"] else {size}
        # A `catch` that is not needed is pruned at once, so a request's size leaves it out.
        # An order's children and undos have its owner, and are not part of its request.
        found = sum(job["task"] not in ("catch", *workflows.TASKS) for job in history.jobs_of[name])
        yield (
            found not in allowed and f"{request['kind']} request {name} of {size} has {found} jobs"
        )


def ended(history):
    # The checks in flows.py decide whether these were rightly cancelled.
    may_cancel = {e["job"] for e in history.events["cancel"]} | history.upstream().keys()
    may_cancel |= {
        i for e in history.events["timeline"] if e["order"] in may_cancel for i in e["children"]
    }
    for job, stored in history.stored.items():
        run, state = history.winner(job), stored["state"]
        if state == "succeeded":
            # After a completion only the commit decides, whatever the run went on to raise.
            valid = run and run.done and (not run.error or run.done != run.end)
        elif state == "failed" and stored["errors"][-1][0] == "Crashed":
            valid = len(history.claims_of[job]) >= (
                1 if stored["task"] == "charge" else MAX_CRASHES
            )
        elif state == "failed":
            valid = run and run.error == "Abort"
        else:
            valid = state == "cancelled" and (job in may_cancel or stored["task"] in CALLBACKS)
        yield (
            not valid
            and f"{stored['task']} job {job} is {state}, but none of its runs ended that way"
        )


def progress_kept(history):
    for job, stored in history.stored.items():
        if stored["task"] == "rated" and stored["state"] == "succeeded":
            yield stored["progress"] != stored["result"] and f"job {job} lost its last progress"


def tags_and_logs_kept(history):
    logs = {e["job"]: e["log"] for e in history.events["tagged"]}
    for job, stored in history.stored.items():
        if stored["task"] == "rated" and stored["state"] == "succeeded":
            log = logs.get(job)
            yield log is None and f"job {job} is not found by its tag"
            is_whole = log is None or (log[-1:] == [stored["result"]] and len(set(log)) == len(log))
            yield not is_whole and f"job {job} has the log {log}"


def rerun(history):
    killed = grouped(history.events["exit_expected"], lambda e: e["process"])
    for job, runs in history.runs_of.items():
        for run, later in itertools.pairwise(sorted(runs, key=lambda run: run.claim["asked"])):
            if run.claim is later.claim:
                yield f"job {job} ran twice on one claim"
                continue
            # Where two claims overlap, either may have been the first.
            firsts = [run] if is_before(run.claim, later.claim) else [run, later]
            by = max(run.claim["time"], later.claim["time"])
            has_reason = any(
                first.error not in (None, "CancelledError")  # an interruption needs its own reason
                or history.lease_end(first.claim) < by
                or any(e["time"] < by for e in killed[first.pid] + killed[first.claim["pid"]])
                for first in firsts
            )
            yield (
                not has_reason
                and f"job {job} ran again as {later.name}, but {run.name} had no fault"
            )


def on_time(history):
    for request in history.requests_of("delayed"):
        for stored in history.jobs_of[request["request"]]:
            for run in history.runs_of[stored["job"]]:
                early = request["time"] + request["delay"] - run.start
                yield early > DRIFT and f"job {run.job} started {early:.2f} s early"

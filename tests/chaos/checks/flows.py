"""Dependants and callbacks run when they are due, and only then."""

CALLBACKS = ("then", "catch", "always")


def ordered(history):
    seen = {e["run"]: e["results"] for e in history.events["upstream"]}
    for job, after in history.upstream().items():
        if job in history.stored:
            yield _order_problem(history, job, after, seen)


def _order_problem(history, job, after, seen):
    runs, cancelled = history.runs_of[job], history.stored[job]["state"] == "cancelled"
    if any(history.stored.get(other, {}).get("state") != "succeeded" for other in after):
        return (runs or not cancelled) and f"job {job} went on after an upstream job had not"
    if cancelled:
        return f"job {job} was cancelled, though its upstream jobs succeeded"
    results = [history.stored[other]["result"] for other in after]
    for run in runs:
        if not all(_ended_by(history, other, run.start) for other in after):
            return f"job {job} started before its upstream jobs had ended"
        if seen.get(run.name, results) != results:
            return f"job {job} was given {seen[run.name]}, not {results}"
    return None


def _ended_by(history, job, time):
    run = history.winner(job)  # without one it crashed, at a time that the journal doesn't show
    return run is None or (run.done or time) < time


def callbacks(history):
    for request in history.requests_of("batch"):
        if jobs := history.jobs_of[request["request"]]:
            members = [job for job in jobs if job["task"] not in CALLBACKS]
            failed = [job for job in members if job["state"] == "failed"]
            due = {"then": not failed, "catch": bool(failed), "always": True}
            for role in CALLBACKS:
                own = [job for job in jobs if job["task"] == role]
                awaited, quorum = (failed, any) if role == "catch" else (members, all)
                problem = _callback_problem(history, own, due[role], awaited, quorum)
                yield problem and f"`{role}` of batch {request['request']} {problem}"


def _callback_problem(history, own, due, awaited, quorum):
    called = [job for job in own if job["state"] != "cancelled" or history.runs_of[job["job"]]]
    if len(called) != due:
        return f"was called {len(called)} times, not {due:d}"
    for run in (run for job in called for run in history.runs_of[job["job"]]):
        if not quorum(_ended_by(history, member["job"], run.start) for member in awaited):
            return "started too soon"
    return None

"""No write is accepted from a run whose job has been claimed again."""


def refused(kind, history):
    accepted = _accepted(kind, history)
    for run in history.runs.values():
        for time, what in _attempts(kind, run):
            if history.is_stale(run, time):
                yield what in accepted and f"job {run.job} took a {kind} from stale run {run.name}"


def _attempts(kind, run):
    if kind in ("result", "failure"):
        ends_so = run.end and run.done == run.end and bool(run.error) == (kind == "failure")
        return [(run.end, run.name)] if ends_so else []
    writes = [write for write in run.writes if write["kind"] == kind]
    return [(w["time"], (run.name, w["step"]) if kind == "step" else run.name) for w in writes]


def _accepted(kind, history):
    stored = history.stored.values()
    match kind:
        case "result":
            return {job["result"] for job in stored}
        case "failure":
            return {message for job in stored for _, message in job["errors"]}
        case "progress":
            return {job["progress"] for job in stored}
        case "step":
            return {(e["value"], e["step"]) for e in history.events["stepped"]}
        case "completion":
            return {row["run"] for row in history.events["effects"]}

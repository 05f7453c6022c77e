"""Once a step's value is stored, later runs get that value and don't run the step."""

from tests.chaos.history import is_before


def resumed(history):
    values = {(e["run"], e["step"]): e["value"] for e in history.events["stepped"]}
    for (name, step), value in values.items():
        first = history.runs[name]
        for run in history.runs_of[first.job] if value == name else ():
            if not is_before(first.claim, run.claim):
                continue
            if any(write.get("step") == step for write in run.writes):
                yield f"job {run.job} ran its finished step {step!r} again in {run.name}"
            elif (got := values.get((run.name, step))) is not None:
                yield got != value and f"job {run.job} got {got} for step {step!r}, not {value}"

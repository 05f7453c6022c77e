"""What was injected, what was checked and what was wrong."""

import re

from tests.chaos.checks import checks_for

_SHOWN = 5


def _repairs_in(line):
    """A worker that makes many repairs at once logs the first ones, and the number of the rest."""
    rest = re.match(r"Repaired (\d+) more", line)
    return int(rest[1]) if rest else 1


class Report:
    def __init__(self, injected, history, kind, seconds, all_faults=True):
        self.injected, self.seconds, self.jobs = injected, seconds, len(history.stored)
        self.checked, self.violations = {}, {}
        self.repairs = [e["text"] for e in history.events["repair"]]
        for name, check in checks_for(kind).items():
            verdicts = list(check(history))
            self.checked[name] = len(verdicts)
            if problems := list(filter(None, verdicts)):
                self.violations[name] = problems
        # Some checks have nothing to examine unless a certain fault was injected.
        required = injected | self.checked if all_faults else injected
        self.missing = [name for name, count in required.items() if not count]

    @property
    def clean(self):
        return not (self.violations or self.missing)

    def __str__(self):
        lines = ["Faults", *(f"{n:9,}  {name}" for name, n in self.injected.items()), "Checks"]
        lines += (f"{n:9,}  {name}" for name, n in self.checked.items())
        lines += ["Repairs", f"{sum(map(_repairs_in, self.repairs)):9,}  logged by the workers"]
        lines += (f"           {text}" for text in self.repairs[:_SHOWN])
        lines += (f"NEVER OCCURRED: {name}" for name in self.missing)
        for name, problems in self.violations.items():
            lines.append(f"VIOLATED {len(problems):,} times: {name}")
            lines += (f"    {problem}" for problem in problems[:_SHOWN])
        verdict = "Clean" if self.clean else "FAILED"
        return "\n".join([*lines, f"{verdict}: {self.jobs:,} jobs in {self.seconds:.0f} s"])

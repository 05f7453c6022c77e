"""What was injected, what was checked and what was wrong."""

from tests.chaos.checks import CHECKS, NEED_SQL

_SHOWN = 5


class Report:
    def __init__(self, injected, history, has_sql, seconds):
        self.injected, self.seconds, self.jobs = injected, seconds, len(history.stored)
        self.checked, self.violations = {}, {}
        for name, check in CHECKS.items():
            if has_sql or name not in NEED_SQL:
                verdicts = list(check(history))
                self.checked[name] = len(verdicts)
                if problems := list(filter(None, verdicts)):
                    self.violations[name] = problems
        self.missing = [name for name, n in (injected | self.checked).items() if not n]

    @property
    def clean(self):
        return not (self.violations or self.missing)

    def __str__(self):
        lines = ["Faults", *(f"{n:9,}  {name}" for name, n in self.injected.items()), "Checks"]
        lines += (f"{n:9,}  {name}" for name, n in self.checked.items())
        lines += (f"NEVER OCCURRED: {name}" for name in self.missing)
        for name, problems in self.violations.items():
            lines.append(f"VIOLATED {len(problems):,} times: {name}")
            lines += (f"    {problem}" for problem in problems[:_SHOWN])
        verdict = "Clean" if self.clean else "FAILED"
        return "\n".join([*lines, f"{verdict}: {self.jobs:,} jobs in {self.seconds:.0f} s"])

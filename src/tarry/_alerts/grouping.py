"""Keeping a flood readable: the first event is told at once, and repeats are summed up."""

import msgspec

from tarry._alerts.alert import Alert
from tarry._alerts.handlers import is_handler
from tarry._core.alerting import Posted
from tarry._core.checks import moment

KEY = "alert-groups"
SEVERAL = "*"
MAX_SUBJECTS = 10  # of one kind at a time; the rest share a group
FIRST_QUIET = 60.0
LONGEST_QUIET = 900.0
_EXAMPLES = 5


class Group(msgspec.Struct, omit_defaults=True):
    quiet_until: float = 0.0
    quiet: float = 0.0
    held: int = 0
    latest: Posted | None = None
    subjects: list[str] = []  # a few of those that share it

    @property
    def next_time(self) -> float:
        """With nothing held it lingers, or an event every 61 s would be told every time."""
        return self.quiet_until + (0 if self.latest else self.quiet)


class Groups(msgspec.Struct):
    kinds: dict[str, dict[str, Group]] = {}

    def next_time(self) -> float | None:
        return min((g.next_time for of in self.kinds.values() for g in of.values()), default=None)

    def add(self, event: Posted) -> None:
        groups = self.kinds.setdefault(event.kind, {})
        own = event.subject in groups or len(groups) < MAX_SUBJECTS or is_handler(event.subject)
        group = groups.setdefault(event.subject if own else SEVERAL, Group())
        group.held += 1
        if group.latest is None or event.at >= group.latest.at:
            group.latest = event
        if not own and event.subject not in group.subjects and len(group.subjects) < _EXAMPLES:
            group.subjects.append(event.subject)

    def release(self, now: float) -> list[Alert]:
        """The alerts to raise now. A group that has stayed quiet is forgotten."""
        alerts = []
        for kind, groups in list(self.kinds.items()):
            for subject, group in list(groups.items()):
                if group.next_time > now:
                    continue
                if group.latest is None:
                    del groups[subject]
                    continue
                alerts.append(_summary(subject, group, group.latest))
                # The shared group stays prompt, because what comes to it may be news.
                longest = FIRST_QUIET if subject == SEVERAL else LONGEST_QUIET
                quiet = min(2 * group.quiet or FIRST_QUIET, longest)
                groups[subject] = Group(now + quiet, quiet)
            if not groups:
                del self.kinds[kind]
        return alerts


def _summary(subject: str, group: Group, latest: Posted) -> Alert:
    message = latest.message
    if len(group.subjects) > 1:
        message = f"{group.held:,} more, as for {', '.join(group.subjects)}. The latest: {message}"
    else:
        subject = latest.subject
        if group.held > 1:
            message = f"{group.held:,} times. The latest: {message}"
    return Alert(latest.kind, subject, message, latest.job_id, group.held, moment(latest.at))

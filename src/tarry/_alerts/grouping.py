"""Grouping repeated events. The first is reported at once, and the repeats in one later alert."""

import msgspec
from msgspec import field

from tarry._alerts.alert import Alert
from tarry._alerts.handlers import is_handler
from tarry._core.alerting import AlertEvent
from tarry._core.checks import moment

KEY = "alert-groups"
SEVERAL = "*"
MAX_SUBJECTS = 10  # of one kind at a time; the other subjects share one group
FIRST_WINDOW = 60.0
LONGEST_WINDOW = 900.0
_EXAMPLES = 5
_CLOCK_TOLERANCE = 5.0


class AlertGroup(msgspec.Struct, omit_defaults=True):
    """The events of one kind and subject. After an alert, repeats wait until the window ends."""

    window_end: float = field(name="quiet_until", default=0.0)
    window: float = field(name="quiet", default=0.0)  # its length
    count: int = field(name="held", default=0)
    latest: AlertEvent | None = None
    subjects: list[str] = []  # examples of the subjects that share the group

    def is_due(self, now: float) -> bool:
        """Whether to report its events now, or to delete it if it has none."""
        if now < self.window_end - self.window - _CLOCK_TOLERANCE:
            return True  # the window starts in the future, so the store's clock has stepped back
        # An empty group stays for one more window. Otherwise an event every 61 s is never grouped.
        return now >= self.window_end + (0 if self.latest else self.window)


class AlertGroups(msgspec.Struct):
    kinds: dict[str, dict[str, AlertGroup]] = {}

    def any_due(self, now: float) -> bool:
        return any(group.is_due(now) for groups in self.kinds.values() for group in groups.values())

    def add(self, event: AlertEvent) -> None:
        groups = self.kinds.setdefault(event.kind, {})
        own = event.subject in groups or len(groups) < MAX_SUBJECTS or is_handler(event.subject)
        group = groups.setdefault(event.subject if own else SEVERAL, AlertGroup())
        group.count += 1
        if group.latest is None or event.at >= group.latest.at:
            group.latest = event
        if not own and event.subject not in group.subjects and len(group.subjects) < _EXAMPLES:
            group.subjects.append(event.subject)

    def pop_due(self, now: float) -> list[Alert]:
        """Return the alerts to raise now, and delete the due groups that have no events."""
        alerts = []
        for kind, groups in list(self.kinds.items()):
            for subject, group in list(groups.items()):
                if not group.is_due(now):
                    continue
                if group.latest is None:
                    del groups[subject]
                    continue
                alerts.append(_summary(subject, group, group.latest))
                # The shared group keeps a short window, because its events may have new subjects.
                longest = FIRST_WINDOW if subject == SEVERAL else LONGEST_WINDOW
                window = min(2 * group.window or FIRST_WINDOW, longest)
                groups[subject] = AlertGroup(now + window, window)
            if not groups:
                del self.kinds[kind]
        return alerts


def _summary(subject: str, group: AlertGroup, latest: AlertEvent) -> Alert:
    message = latest.message
    if len(group.subjects) > 1:
        examples = ", ".join(group.subjects)
        message = f"{group.count:,} more, for example for {examples}. The latest: {message}"
    else:
        subject = latest.subject
        if group.count > 1:
            message = f"{group.count:,} times. The latest: {message}"
    return Alert(latest.kind, subject, message, latest.job_id, group.count, moment(latest.at))

"""An alert as handlers and the history see it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime


@dataclass(frozen=True, slots=True)
class Alert:
    """A report of something that needs attention. `app.on_alert` handlers receive these.

    `str(alert)` gives one line for a chat or a pager.

    Attributes:
        kind: "job_failed", "schedule_missed", "worker_lost", "queue_stalled", "breaker_opened",
            "stampede" or "undo_failed".
        subject: The task, schedule, host, queue, breaker or function. "*" means several.
        message: What happened. It can quote a job's error.
        job_id: The job that it is about, if there is one.
        count: The number of events in this alert. The other fields describe the latest.
        at: When the latest event happened.
    """

    kind: str
    subject: str
    message: str
    job_id: str | None = None
    count: int = 1
    at: datetime = field(default_factory=lambda: datetime.now(UTC))

    def __str__(self) -> str:
        return f"{self.kind} ({self.subject}): {self.message}"

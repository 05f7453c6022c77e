"""An alert as handlers and the history see it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime


@dataclass(frozen=True, slots=True)
class Alert:
    kind: str
    subject: str  # the task, schedule, host, queue, breaker or function; "*" for several
    message: str
    job_id: str | None = None
    count: int = 1  # of the events that it stands for; the other fields are those of the latest
    at: datetime = field(default_factory=lambda: datetime.now(UTC))

    def __str__(self) -> str:
        return f"{self.kind} ({self.subject}): {self.message}"

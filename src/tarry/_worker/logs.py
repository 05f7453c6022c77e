"""A worker's log: one line for each event, readable or as JSON."""

import logging
from collections.abc import Sequence
from datetime import datetime
from time import monotonic

import msgspec

from tarry._core.checks import printable
from tarry._jobs.api.run import CURRENT
from tarry._stores.contract import Claimed

log = logging.getLogger("tarry")

_FIELDS = ("job_id", "task", "queue", "attempt")
_SUCCESSES_A_SECOND = 20


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created).astimezone()
        run = CURRENT.get(None)
        trace = getattr(record, "traceback", "")
        if record.exc_info:
            trace = self.formatException(record.exc_info)
        trace = printable(str(trace), keep="\n\t").rstrip()
        if self._as_json:
            line: dict[str, object] = {
                "time": at.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "pid": record.process,
                "message": printable(record.getMessage(), keep="\n\t"),
            }
            line |= {"job_id": run.id, "task": run.task, "attempt": run.attempt} if run else {}
            line |= {field: getattr(record, field) for field in _FIELDS if hasattr(record, field)}
            line |= {"traceback": trace} if trace else {}
            return msgspec.json.encode(line, enc_hook=str).decode()
        # Escaped and indented, so that no text in a job can pass for a line of the log.
        source = f"[{run.task} {run.id}] " if run else ""
        text = (
            f"{at:%Y-%m-%d %H:%M:%S} {record.levelname:<7} {source}{printable(record.getMessage())}"
        )
        return "\n    ".join([text, *trace.splitlines()])


def configure(style: str | None, level: str) -> None:
    """With no `style`, an app that has set up logging keeps its handlers."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style == "json"))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=style is not None)
    log.setLevel(level.upper())


class SuccessLog:
    """A line for each success until they come too fast to read, and then their number."""

    def __init__(self) -> None:
        self._until, self._count = 0.0, 0

    def add(self, jobs: Sequence[Claimed]) -> None:
        if (now := monotonic()) >= self._until:
            if self._count > _SUCCESSES_A_SECOND:
                log.info("%d more jobs succeeded", self._count - _SUCCESSES_A_SECOND)
            self._until, self._count = now + 1, 0
        for job in jobs[: max(_SUCCESSES_A_SECOND - self._count, 0)]:
            fields = {"job_id": job.id, "task": job.task, "attempt": job.attempt}
            log.info("%s %s succeeded", job.task, job.id, extra=fields)
        self._count += len(jobs)

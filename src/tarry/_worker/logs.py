"""A worker's log: one line for each event, readable or as JSON."""

import logging
import re
from collections.abc import Sequence
from datetime import datetime
from time import monotonic

import msgspec

from tarry._core.checks import printable
from tarry._core.logger import log
from tarry._jobs.api.run import CURRENT
from tarry._jobs.runtime.outcome_log import ERROR_FIELD
from tarry._stores.contract import Claimed

_SUCCESSES_A_SECOND = 20

# Any other attribute of a record came from `extra=`, or from a filter.
_NOT_EXTRA = {*vars(logging.LogRecord("", 0, "", 0, "", None, None)), "message", "asctime"}
_OWN_KEYS = ("time", "level", "logger", "pid")
# JSON allows these unescaped, but some readers take them for the end of a line or a command.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


class _TextFormatter(logging.Formatter):
    """Escapes and indents, so that no text in a job can pass for a line of the log."""

    def format(self, record: logging.LogRecord) -> str:
        run, about_failure = CURRENT.get(None), _is_failure(record)
        source = f"[{run.task} {run.id}] " if run and not about_failure else ""
        message = printable(record.getMessage())
        text = f"{_time(record):%Y-%m-%d %H:%M:%S} {record.levelname:<7} {source}{message}"
        if about_failure and record.levelno < logging.ERROR:
            return text  # an outage can cause thousands of retries, which would hide the rest
        return "\n    ".join([text, *_traceback(self, record).splitlines()])


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": _time(record).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": printable(record.getMessage(), keep="\n\t"),
        }
        if run := CURRENT.get(None):
            line |= {"job_id": run.id, "task": run.task, "attempt": run.attempt}
        for key, value in vars(record).items():
            if key not in _NOT_EXTRA and key != "traceback":
                name = f"extra_{key}" if key in _OWN_KEYS else printable(str(key))
                line[name] = _json_value(value)
        if trace := _traceback(self, record):
            line["traceback"] = trace
        text = msgspec.json.encode(line).decode()
        return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _is_failure(record: logging.LogRecord) -> bool:
    return record.name == log.name and hasattr(record, ERROR_FIELD)


def _time(record: logging.LogRecord) -> datetime:
    return datetime.fromtimestamp(record.created).astimezone()


def _traceback(formatter: logging.Formatter, record: logging.LogRecord) -> str:
    trace = str(getattr(record, "traceback", ""))
    # A failure's stored traceback is used if there is one, because its size has a limit.
    if record.exc_info and record.exc_info[0] and not (trace and _is_failure(record)):
        trace = formatter.formatException(record.exc_info)
    return printable(f"{trace.rstrip()}\n{record.stack_info or ''}", keep="\n\t").strip()


def _json_value(value: object) -> object:
    """Return the value as JSON, or else as text. One odd value must not lose the line."""
    try:
        return msgspec.Raw(msgspec.json.encode(value, enc_hook=str))
    except Exception:
        try:
            return printable(str(value))
        except Exception:
            return f"(a {type(value).__name__} that could not be shown)"


def _has_no_other_handler(record: logging.LogRecord) -> bool:
    """False for a line of tarry's that the app's own handler has already written."""
    handlers = log.handlers if record.name.partition(".")[0] == log.name else ()
    return all(isinstance(handler, logging.NullHandler) for handler in handlers)


def configure(style: str | None, level: str | None) -> None:
    """With no `style`, an app keeps its own handlers. With no `level`, it keeps its own level."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if style == "json" else _TextFormatter())
    if style is None:
        handler.addFilter(_has_no_other_handler)
    chosen = (level or "info").upper()
    logging.basicConfig(handlers=[handler], level=chosen, force=style is not None)
    if level or log.level == logging.NOTSET:
        log.setLevel(chosen)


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

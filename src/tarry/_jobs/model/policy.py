"""The task options that the engine itself understands. Features read their own options."""

import logging
import random
from collections.abc import Mapping, Sequence
from typing import Any

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument
from tarry._guards.breaker import Breaker
from tarry._guards.rules import matcher, waits
from tarry._jobs.model.metadata import JobMetadata

log = logging.getLogger("tarry")

ALL_ARGUMENTS = "*"
KEEP = 24 * 3600.0
KEEP_FAILED = 30 * 24 * 3600.0

OPTIONS = frozenset({
    "name", "aliases", "queue", "priority", "attempts", "backoff", "retry_on", "timeout", "expires",
    "isolate", "keep", "breaker", "middleware", "missing", "via", "hide_args", "soft_timeout",
    "ignore_result", "logs",
})  # fmt: skip


class Policy:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.aliases = [checks.name(a, "an alias") for a in listed(options.get("aliases", ()))]
        self.queue = checks.name(options.get("queue", "default"), "queue")
        self.priority = priority(options.get("priority", 0))
        self.attempts = checks.whole(options.get("attempts", 15), "attempts", 1)
        self._backoff = waits(options.get("backoff", _doubling))
        self.retries = matcher(options.get("retry_on", BaseException), "retry_on")
        self.timeout = _optional(options.get("timeout"), "timeout")
        self.soft_timeout = _optional(options.get("soft_timeout"), "soft_timeout")
        self.ignore_result = bool(options.get("ignore_result"))
        self.logs = bool(options.get("logs", True))
        self.expires = _optional(options.get("expires"), "expires")
        self.isolate = bool(options.get("isolate"))
        self.keep = checks.seconds(options.get("keep", KEEP), "keep")
        self.breaker: Breaker | None = options.get("breaker")
        self.middleware = list(options.get("middleware", ()))
        self.missing: str = options.get("missing", "fail")
        self.via: str = options.get("via", "store")
        hide = options.get("hide_args", False)
        self.hidden = [ALL_ARGUMENTS] * hide if isinstance(hide, bool) else listed(hide)

        if self.soft_timeout and self.timeout and self.soft_timeout >= self.timeout:
            raise InvalidArgument(
                f"soft_timeout ({self.soft_timeout:g} s) must be shorter than timeout "
                f"({self.timeout:g} s), or the job would have no time to clean up"
            )
        if not isinstance(self.breaker, Breaker | None):
            raise InvalidArgument(f"breaker must come from app.breaker(), got {self.breaker!r}")
        if self.missing not in ("fail", "skip"):
            raise InvalidArgument(f"missing must be 'fail' or 'skip', got {self.missing!r}")
        if self.via not in ("store", "broker"):
            raise InvalidArgument(f"via must be 'store' or 'broker', got {self.via!r}")

    def retry_job_in(
        self, attempt: int, metadata: JobMetadata, asked: float | None = None
    ) -> float | None:
        """`retry_in`, with the job's own attempts and backoff if it has them."""
        if asked is None and metadata.backoff:
            asked = metadata.backoff[min(attempt, len(metadata.backoff)) - 1]
        return self.retry_in(attempt, metadata.attempts, asked)

    def retry_in(
        self, attempt: int, attempts: int | None, asked: float | None = None
    ) -> float | None:
        """Return the wait after this attempt has failed, or None if it was the last.

        `attempts` replaces the task's number of attempts, unless it is None.
        """
        if attempt >= (attempts or self.attempts):
            return None
        if asked is not None:
            return asked
        try:
            return checks.seconds(self._backoff(attempt), "backoff's result")
        except Exception:
            log.exception("A backoff function raised an error, so the default backoff is used")
            return _doubling(attempt)


def priority(value: int) -> int:
    return checks.whole(value, "priority", -100, 100)


def owner_name(owner: str | int) -> str:
    return checks.name(str(owner) if type(owner) is int else owner, "owner")  # type: ignore[arg-type]


def _optional(value: Duration | None, what: str) -> float | None:
    return None if value is None else checks.seconds(value, what, zero=False)


def listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _doubling(attempt: int) -> float:
    return min(2.0 ** min(attempt, 12), 3600) * random.uniform(0.75, 1)

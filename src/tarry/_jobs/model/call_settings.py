"""Where and when a call's job is queued."""

from typing import Any

import msgspec

from tarry._jobs.model.definition import Definition


class CallSettings(msgspec.Struct):
    """A task's defaults, with the checked options of `using()` on top."""

    queue: str = "default"
    priority: int = 0
    delay: float = 0.0
    at: float | None = None
    expires_in: float | None = None
    expires_at: float | None = None
    owner: str | None = None
    after: tuple[str, ...] = ()
    connection: object = None
    key: str | None = None
    tags: tuple[str, ...] = ()
    timeout: float | None = None
    attempts: int | None = None
    timed: bool = False  # `delay` or `at` was given, even if that time has already come
    customized: bool = False  # one of `after`, `key`, `timeout` and `attempts` was given
    handles: tuple[Any, ...] = ()  # the `Job` objects among those given as `after`
    given: dict[str, Any] | None = None  # the caller's arguments, if the task takes a key from them

    @classmethod
    def of(cls, task: Definition | None) -> "CallSettings":
        if task is None:
            return cls()
        return cls(task.policy.queue, task.policy.priority, expires_in=task.policy.expires)

"""Background work that a feature gives to every worker."""

from collections.abc import Callable
from typing import NamedTuple


class WorkerInfo(NamedTuple):
    id: str
    queues: tuple[str, ...]  # empty for all
    lease: float
    cron: bool
    intake: bool = True  # whether it takes messages from a broker


class MaintenanceTask(NamedTuple):
    """Work that a worker repeats on a thread of its own. If `step` raises, it is called again."""

    name: str
    step: Callable[[], float]  # returns the seconds until it should be called again
    channel: str | None = None  # a notification on this channel calls it at once
    close: Callable[[], None] | None = None  # called on the same thread when the worker stops

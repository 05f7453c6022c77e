"""How a worker is set up."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tarry._core import checks
from tarry._errors import ConfigError

THREADS = 8
GRACE = 25.0
LEASE = 12.0
MAX_MEMORY = 1024


def default_processes() -> int:
    # Capped, because a container often sees all of its host's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 4)


def queue_names(queues: str | Sequence[str] | None) -> tuple[str, ...]:
    names = queues.split(",") if isinstance(queues, str) else queues or ()
    return tuple(dict.fromkeys(checks.name(n.strip(), "a queue") for n in names if n.strip()))


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    queues: tuple[str, ...] = ()  # empty for all
    strict: bool = False
    processes: int = 1
    threads: int = THREADS
    grace: float = GRACE
    lease: float = LEASE
    max_memory: int = MAX_MEMORY  # MiB; 0 for no limit
    burst: bool = False
    cron: bool = True
    prefork: bool = False  # with one thread: every child is isolated, and stays while it is idle

    def __post_init__(self) -> None:
        checks.whole(self.processes, "processes", 1, 1024)
        checks.whole(self.threads, "threads", 1, 100_000)
        checks.whole(self.max_memory, "max-memory", 0)
        checks.seconds(self.grace, "grace")
        if checks.seconds(self.lease, "lease") < 0.5:
            raise ConfigError(f"lease must be at least 0.5 s, got {self.lease:g}")
        if self.strict and not self.queues:
            raise ConfigError("strict order needs a list of queues, the most urgent first")

    @property
    def all_isolated(self) -> bool:
        return self.prefork and self.threads == 1

    @property
    def slots(self) -> int:
        return self.processes * self.threads

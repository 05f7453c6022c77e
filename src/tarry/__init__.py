"""Durable jobs, cluster-wide cron, locks, breakers and a stampede-proof cache."""

from tarry._alerts.alert import Alert
from tarry._app import App
from tarry._cache.cache import Cache
from tarry._cache.function import Cached
from tarry._cache.report import CacheStats
from tarry._codec import MissingReference
from tarry._cron.expression import Cron, InvalidCron
from tarry._cron.status import ScheduleStatus, Tick
from tarry._errors import (
    BrokerUnavailable,
    CircuitOpen,
    ConfigError,
    DecryptionFailed,
    FileGone,
    InvalidArgument,
    InvalidState,
    JobCancelled,
    JobFailed,
    JobNotFound,
    LeaseLost,
    LockTimeout,
    ResultTimeout,
    ScheduleNotFound,
    StoreUnavailable,
    TarryError,
    TooLarge,
)
from tarry._files.file import File
from tarry._guards.breaker import Breaker
from tarry._guards.lease import Lease
from tarry._guards.lock import Lock
from tarry._guards.retry import retrying
from tarry._jobs.batch import Batch, BatchStatus
from tarry._jobs.calls import Call
from tarry._jobs.depends import Depends
from tarry._jobs.job import Job
from tarry._jobs.policy import Debounce, Limit, Rate
from tarry._jobs.queues import Queue
from tarry._jobs.run import Run, current
from tarry._jobs.signals import Abort, Retry, Snooze
from tarry._jobs.status import JobError, JobStatus, Progress
from tarry._jobs.task import Task
from tarry._stores.contract import State

__all__ = [
    "Abort",
    "Alert",
    "App",
    "Batch",
    "BatchStatus",
    "Breaker",
    "BrokerUnavailable",
    "Cache",
    "CacheStats",
    "Cached",
    "Call",
    "CircuitOpen",
    "ConfigError",
    "Cron",
    "Debounce",
    "DecryptionFailed",
    "Depends",
    "File",
    "FileGone",
    "InvalidArgument",
    "InvalidCron",
    "InvalidState",
    "Job",
    "JobCancelled",
    "JobError",
    "JobFailed",
    "JobNotFound",
    "JobStatus",
    "Lease",
    "LeaseLost",
    "Limit",
    "Lock",
    "LockTimeout",
    "MissingReference",
    "Progress",
    "Queue",
    "Rate",
    "ResultTimeout",
    "Retry",
    "Run",
    "ScheduleNotFound",
    "ScheduleStatus",
    "Snooze",
    "State",
    "StoreUnavailable",
    "TarryError",
    "Task",
    "Tick",
    "TooLarge",
    "current",
    "retrying",
]

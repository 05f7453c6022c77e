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
    ResultNotStored,
    ResultTimeout,
    ScheduleNotFound,
    SignalTimeout,
    SoftTimeout,
    StoreUnavailable,
    TarryError,
    TooLarge,
)
from tarry._files.file import File
from tarry._guards.breaker import Breaker
from tarry._guards.lease import Lease
from tarry._guards.lock import Lock
from tarry._guards.overview import BreakerStatus, LockStatus, LockWaiterStatus
from tarry._guards.retry import retrying
from tarry._jobs.api.batch import Batch, BatchStatus
from tarry._jobs.api.blockers import Blocker
from tarry._jobs.api.call import Call
from tarry._jobs.api.history import JobHistory, JobStats, Percentiles
from tarry._jobs.api.holders import LimitKeyStatus
from tarry._jobs.api.job import Job
from tarry._jobs.api.limits import LimitStatus
from tarry._jobs.api.log_lines import LogLine
from tarry._jobs.api.queue import Queue
from tarry._jobs.api.run import Run, current
from tarry._jobs.api.steps.step import Step
from tarry._jobs.api.task import Task
from tarry._jobs.api.timeline import StepStatus
from tarry._jobs.features.fair import Fair
from tarry._jobs.features.limit_rules import Limit, Rate
from tarry._jobs.features.ordered import Order
from tarry._jobs.features.unique import Debounce, Unique
from tarry._jobs.model.control import Abort, Retry, Snooze
from tarry._jobs.model.injection import Depends
from tarry._jobs.state.status import JobError, JobStatus, Progress
from tarry._stores.contract import State

__all__ = [
    "Abort",
    "Alert",
    "App",
    "Batch",
    "BatchStatus",
    "Blocker",
    "Breaker",
    "BreakerStatus",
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
    "Fair",
    "File",
    "FileGone",
    "InvalidArgument",
    "InvalidCron",
    "InvalidState",
    "Job",
    "JobCancelled",
    "JobError",
    "JobFailed",
    "JobHistory",
    "JobNotFound",
    "JobStats",
    "JobStatus",
    "Lease",
    "LeaseLost",
    "Limit",
    "LimitKeyStatus",
    "LimitStatus",
    "Lock",
    "LockStatus",
    "LockTimeout",
    "LockWaiterStatus",
    "LogLine",
    "MissingReference",
    "Order",
    "Percentiles",
    "Progress",
    "Queue",
    "Rate",
    "ResultNotStored",
    "ResultTimeout",
    "Retry",
    "Run",
    "ScheduleNotFound",
    "ScheduleStatus",
    "SignalTimeout",
    "Snooze",
    "SoftTimeout",
    "State",
    "Step",
    "StepStatus",
    "StoreUnavailable",
    "TarryError",
    "Task",
    "Tick",
    "TooLarge",
    "Unique",
    "current",
    "retrying",
]

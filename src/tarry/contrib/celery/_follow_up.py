"""Telling Celery of an end that its tracer has not seen: a revocation, a time limit or a crash."""

import signal
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app.task import Context
from celery.exceptions import Retry, TimeLimitExceeded, WorkerLostError

from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state import lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import LoadedJob
from tarry._stores.contract import State
from tarry.contrib.celery import _internals
from tarry.contrib.celery._message import TaskMessage
from tarry.contrib.celery._outbox import Outbox
from tarry.contrib.celery._revocation import TERMINATED
from tarry.contrib.celery._running import TaskRunner, report_failure, stores_errors


def follow_up(celery: Any, engine: Engine, runner: TaskRunner, job_id: str, box: Outbox) -> None:
    row = engine.core.store.get([job_id]).get(job_id)
    if row is None or (message := TaskMessage.unpack(engine.core, row.payload)) is None:
        return
    box.message, metadata = message, JobMetadata.load(row.metadata)
    try:
        request = Context(runner.request(message))
    except Exception:  # its body cannot be decoded, but its result can still be stored
        request = Context(message.headers)
    task = celery.tasks.get(row.task)
    if row.state is State.CANCELLED:
        expiry = lifecycle.expiry(LoadedJob(row, metadata))
        expired = expiry is not None and expiry <= (row.finished_at or 0)
        _revoked(celery, task, request, metadata.reason == TERMINATED, expired)
    elif row.state is not State.FAILED:  # it has been replayed
        return
    elif task is None:
        lost = WorkerLostError(metadata.errors[-1].message)
        celery.backend.mark_as_failure(request.id, lost, request=request)
    elif metadata.errors[-1].type == "TimeoutError":
        _timed_out(task, request, metadata.timeout or task.time_limit)
    else:
        _lost(task, request, metadata.errors[-1].message)


def _revoked(celery: Any, task: Any, request: Any, terminated: bool, expired: bool) -> None:
    reason = "terminated" if terminated else "expired" if expired else "revoked"
    stored = task is None or stores_errors(task, request)
    (task or celery).backend.mark_as_revoked(request.id, reason, request, stored)
    signum = signal.SIGTERM if terminated else None
    signals.task_revoked.send(
        task, request=request, terminated=terminated, signum=signum, expired=reason == "expired"
    )


def _raised(error: Exception) -> Any:
    try:
        raise error
    except Exception:
        return ExceptionInfo()


def _timed_out(task: Any, request: Any, limit: float | None) -> None:
    error = TimeLimitExceeded(limit)
    einfo = _raised(error)
    report_failure(task, request, error, einfo)
    task.on_failure(error, request.id, request.args, request.kwargs, einfo)
    if _internals.overrides(task, "after_return"):
        task.after_return(states.FAILURE, error, request.id, request.args, request.kwargs, None)
    if task.acks_late and not task.acks_on_timeout:
        task.signature_from_request(request).apply_async()


def _lost(task: Any, request: Any, how: str) -> None:
    error = WorkerLostError(f"Worker exited prematurely: {how}.")
    einfo = _raised(error)
    if _has_succeeded(task, request):
        return
    spent = task.max_retries is not None and request.retries >= task.max_retries
    if spent or not task.retry_on_worker_lost:
        report_failure(task, request, error, einfo)
        return
    delay = task.default_retry_delay
    task.signature_from_request(request, countdown=delay, retries=request.retries + 1).apply_async()
    if stores_errors(task, request):
        task.backend.mark_as_retry(request.id, error, einfo.traceback, request=request)
    task.on_retry(error, request.id, request.args, request.kwargs, einfo)
    signals.task_retry.send(task, request=request, reason=Retry(exc=error, when=delay), einfo=einfo)


def _has_succeeded(task: Any, request: Any) -> bool:
    try:
        return bool(task.backend.get_state(request.id) == states.SUCCESS)
    except NotImplementedError:  # the project has no backend
        return False

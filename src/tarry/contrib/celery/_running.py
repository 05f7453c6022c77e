"""Running a Celery task inside a job, through Celery's own tracer."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import msgspec
from celery import signals, states
from celery.app.task import Context
from celery.exceptions import Reject, SoftTimeLimitExceeded
from celery.worker.request import Request
from kombu import serialization

from tarry._core.checks import printable
from tarry._jobs.api.run import CURRENT, Run
from tarry._jobs.model.failure import Failure
from tarry._jobs.runtime import soft_timeout
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import NewJob, Success
from tarry.contrib.celery import _internals
from tarry.contrib.celery._backend import StoreBackend
from tarry.contrib.celery._feature import is_replay
from tarry.contrib.celery._message import TaskMessage, key_of
from tarry.contrib.celery._outbox import Outbox
from tarry.contrib.celery._revocation import REVOKED, Revocations
from tarry.contrib.celery._start import mark_started

log = logging.getLogger("tarry")

# The receivers of these packages never look at a task's stored result.
_INDIFFERENT = ("celery.fixups.", "opentelemetry.", "sentry_sdk.", "ddtrace.")
_LONGEST_SHOWN = 1024


class TaskRunner:
    def __init__(self, celery: Any, engine: Engine, hostname: str) -> None:
        self._celery, self._engine, self.hostname = celery, engine, hostname
        self.accept: set[str] = serialization.prepare_accept_content(celery.conf.accept_content)
        self._revocations = Revocations(engine)
        self._tracers: dict[str, Callable[..., Any]] = {}
        self._observed: dict[tuple[str, int], bool] = {}
        self._runs_left = celery.conf.worker_max_tasks_per_child or math.inf

    def request(self, message: TaskMessage, redelivered: bool = False) -> dict[str, Any]:
        """What Celery's worker would put into `self.request`."""
        args, kwargs, canvas = message.load_call(self.accept)
        properties = message.properties
        delivery = {"priority": properties.get("priority"), "redelivered": redelivered}
        return {
            **message.headers,
            **canvas,
            "args": args,
            "kwargs": kwargs,
            "hostname": self.hostname,
            "is_eager": False,
            "properties": properties,
            "reply_to": properties.get("reply_to"),
            "correlation_id": properties.get("correlation_id"),
            "delivery_info": delivery | properties.get("delivery_info", {}),
        }

    def run(self, name: str, args: Any, kwargs: Any) -> Success | Outcome:
        run, task = CURRENT.get(), self._celery.tasks[name]
        job, metadata = run._job, run._metadata
        self._celery.set_current()  # for this thread; a signature without an app uses it
        message = TaskMessage.unpack(self._engine.core, job.payload)
        message = message or self._sent_by_name(run, args, kwargs)
        headers, replayed = message.headers, is_replay(metadata)
        if replayed:  # someone wants it now, with a new set of retries
            headers["retries"] = min(headers.get("retries") or 0, job.attempt - 1)
            headers["expires"] = None
        elif self._revocations.cover(headers, run._token):
            return Outcome(job.id, run._token, OutcomeKind.SKIPPED, Failure("Revoked", REVOKED))
        redelivered = bool(metadata.crashes or metadata.lease_expirations)
        box = Outbox(self._engine, job.queue, message)
        box.task_id, box.task_name, box.retries = headers["id"], name, headers.get("retries") or 0
        try:
            request = self.request(message, redelivered)
        except Exception as error:
            log.error("The message of %s[%s] cannot be decoded: %r", name, box.task_id, error)
            task.backend.mark_as_failure(box.task_id, error, request=Context(headers))
            return self._failed(run, box, error)
        backend = task.backend
        if isinstance(backend, StoreBackend) and Outbox.on(backend.engine):
            box.holds_callbacks, box.is_observed = True, self._is_observed(task)
            is_first = job.attempt == 1 and metadata.key == key_of(box.task_id)
            box.may_have_succeeded = redelivered or not is_first
        marked = b"" if task.acks_late else mark_started(run)
        if marked is None:
            return Outcome.unstarted(job.id, run._token)
        self._runs_left -= 1
        run._last_in_process = self._runs_left <= 0
        if signals.task_received.receivers:
            self._announce(task, message, request)
        outcome = self._trace(run, task, message, request, box)
        if isinstance(outcome, Success):
            outcome.metadata = marked
        return outcome

    def _sent_by_name(self, run: Run, args: Any, kwargs: Any) -> TaskMessage:
        """For a job from `App.send` or `tarry enqueue`."""
        content = serialization.dumps(
            (args or (), kwargs or {}, {}), self._celery.conf.task_serializer
        )
        route = {"delivery_info": {"exchange": "", "routing_key": run._job.queue}}
        return TaskMessage({"id": run.id, "task": run.task, "root_id": run.id}, route, *content)

    def _is_observed(self, task: Any) -> bool:
        after = (signals.task_success, signals.task_postrun)
        key = task.name, len(after[0].receivers) + len(after[1].receivers)
        if key not in self._observed:
            hooks = any(_internals.overrides(task, m) for m in ("on_success", "after_return"))
            self._observed[key] = hooks or any(
                not str(getattr(receiver, "__module__", "")).startswith(_INDIFFERENT)
                for signal in after
                for receiver in _internals.receivers(signal, task)
            )
        return self._observed[key]

    def _announce(self, task: Any, message: TaskMessage, request: dict[str, Any]) -> None:
        delivery = SimpleNamespace(
            properties=message.properties, delivery_info=request["delivery_info"]
        )
        received = Request(
            delivery, hostname=self.hostname, app=self._celery, task=task, decoded=True,
            headers=message.headers, body=(request["args"], request["kwargs"], request),
        )  # fmt: skip
        consumer = _ConsumerStandIn(self._celery, self.hostname)
        signals.task_received.send(sender=consumer, request=received)

    def _trace(
        self, run: Run, task: Any, message: TaskMessage, request: dict[str, Any], box: Outbox
    ) -> Success | Outcome:
        if (tracer := self._tracers.get(task.name)) is None:
            tracer = self._tracers[task.name] = _internals.build_tracer(task, self.hostname)
        soft = (request.get("timelimit") or (None, None))[1] or task.soft_time_limit
        limit = (
            soft_timeout.on_main_thread(soft, SoftTimeLimitExceeded())
            if soft and run._on_main_thread
            else contextlib.nullcontext()
        )
        error: Any
        try:
            with limit:
                value, info, _, shown = tracer(
                    request["id"], request["args"], request["kwargs"], request
                )
            state, error = (info.state, info.retval) if info else (states.SUCCESS, None)
        except Reject as rejection:
            state, error = states.REJECTED, rejection
        except BaseException as fatal:  # Celery's process would have ended
            if isinstance(fatal, KeyboardInterrupt) and not run._on_main_thread:
                raise
            run._last_in_process = True
            failure = Failure("Crashed", printable(f"it raised {fatal!r}"))
            return Outcome(run.id, run._token, OutcomeKind.FAILED, failure)
        if state == states.RETRY and box.retry:
            return self._again(run, box, box.retry, Failure.of(error.exc or error))
        if box.retry:  # the task has asked for it, and then ended in another way
            box.writes.jobs.append(box.retry)
        if state == states.REJECTED:
            return self._rejected(run, task, message, request, box, error)
        if state == states.FAILURE:
            return self._failed(run, box, error)
        if state != states.SUCCESS:  # it was replaced, ignored, or retried in another queue
            value = shown = f"{state}: {error}"
        elif task.ignore_result or request.get("ignore_result"):
            value = None
        result = self._engine.core.cipher.seal(_shown(value, shown))
        return Success(run.id, run._token, result, run._task.policy.keep, box.attachment())

    def _failed(self, run: Run, box: Outbox, error: BaseException) -> Outcome:
        failure = Failure.of(error)
        return Outcome(
            run.id, run._token, OutcomeKind.FAILED, failure,
            attachment=box.attachment(), reported=True,  # Celery has logged it
        )  # fmt: skip

    def _again(self, run: Run, box: Outbox, job: NewJob, failure: Failure) -> Outcome:
        """A retry is the next attempt of the same job."""
        box.writes.next_attempt = job
        delay = max((job.at or 0) - time.time(), 0)
        kind = OutcomeKind.FAILED
        return Outcome(run.id, run._token, kind, failure, delay, attachment=box.attachment())

    def _rejected(
        self,
        run: Run,
        task: Any,
        message: TaskMessage,
        request: dict[str, Any],
        box: Outbox,
        error: Any,
    ) -> Outcome:
        if error.requeue and task.acks_late:
            message.properties.setdefault("delivery_info", {})["redelivered"] = True
            again = message.job(self._engine.core, run.id, box.queue, low_first=False)
            return self._again(run, box, again, Failure.of(error))
        if not error.requeue:
            report_failure(task, Context(request), error)
        return self._failed(run, box, error)


class _ConsumerStandIn:
    """Stands for Celery's consumer as the sender of a signal."""

    def __init__(self, app: Any, hostname: str) -> None:
        self.app, self.hostname = app, hostname


def stores_errors(task: Any, request: Any) -> bool:
    ignored = vars(request).get("ignore_result")
    return not (task.ignore_result if ignored is None else ignored) or bool(
        task.store_errors_even_if_ignored
    )


def report_failure(task: Any, request: Any, error: Exception, einfo: Any = None) -> None:
    """Do what Celery's worker does for a failure that the tracer has not handled."""
    stored = stores_errors(task, request)
    task.backend.mark_as_failure(request.id, error, request=request, store_result=stored)
    with _internals.as_current_task(task, request):
        signals.task_failure.send(
            sender=task, task_id=request.id, exception=error, args=request.args,
            kwargs=request.kwargs, traceback=error.__traceback__, einfo=einfo,
        )  # fmt: skip


def _shown(value: object, text: str | None) -> bytes:
    """The job's result is for people. The backend has the value itself."""
    is_short = isinstance(value, str) and len(value) <= _LONGEST_SHOWN
    if value is None or type(value) in (bool, int, float):
        with contextlib.suppress(ValueError):  # thousands of digits
            return msgspec.json.encode(value)
    return msgspec.json.encode(printable(str(value if is_short else text), keep="\n\t"))

"""Sentry: an event for each job that fails, and check-ins for schedules."""

import atexit
import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import msgspec
import sentry_sdk
from sentry_sdk.crons import capture_checkin
from sentry_sdk.scope import add_global_event_processor, use_isolation_scope, use_scope

from tarry._app import App
from tarry._codec import without_mark
from tarry._cron import records
from tarry._errors import ConfigError, InvalidArgument, TarryError
from tarry._jobs.api.run import CURRENT, Run
from tarry._jobs.model import payload
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.policy import ALL_ARGUMENTS
from tarry._jobs.runtime.error_privacy import has_secrets, reportable_error
from tarry._jobs.runtime.outcome import Outcome
from tarry._jobs.runtime.outcome_log import ERROR_FIELD, certain_failure
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import JobRow, State
from tarry.contrib._sentry_monitors import monitor_config, slug

__all__ = ["instrument"]

_Scopes = tuple[sentry_sdk.Scope, sentry_sdk.Scope]  # the isolation scope and the current scope

# The job's scopes are needed again after its middleware has ended, to report its error.
_job_scopes: ContextVar[tuple[Run, _Scopes]] = ContextVar("tarry.sentry")
_instrumented: list[Engine] = []


def instrument(
    app: App, *, every_attempt: bool = False, monitor: bool | Collection[str] = True
) -> None:
    """Report the app's failed jobs to Sentry, and give each job a scope of its own.

    Call this in the module that makes the app, before or after `sentry_sdk.init()`.

    Args:
        app: The app to report on.
        every_attempt: Also report the failed attempts that will be retried, as warnings.
        monitor: Whether schedules send check-ins, or the names of the schedules that do.

    Raises:
        ConfigError: The app is already instrumented.
        InvalidArgument: `monitor` is not a bool or a collection of names.

    Example:
        sentry_sdk.init(dsn=...)
        app = tarry.App()
        instrument(app)
    """
    engine = app._engine
    if engine in _instrumented:
        raise ConfigError("this app is already instrumented")
    if not isinstance(monitor, bool | Collection):
        raise InvalidArgument(f"monitor must be True, False or schedule names, got {monitor!r}")
    if not _instrumented:
        add_global_event_processor(_filter_event)
        atexit.register(sentry_sdk.flush)  # the SDK does this only with its default integrations
    _instrumented.append(engine)
    reporter = _Reporter(app, every_attempt, [monitor] if isinstance(monitor, str) else monitor)
    engine.middleware.insert(0, reporter.in_own_scope)
    # Before the log line, or the SDK would take this event for a duplicate of that line.
    engine.outcome_listeners.insert(0, reporter.report_raised)
    engine.error_listeners.insert(0, reporter.report_stored)


class _Reporter:
    def __init__(self, app: App, every_attempt: bool, monitor: bool | Collection[str]) -> None:
        self._engine, self._declared = app._engine, app._declared
        self._every_attempt, self._monitor = every_attempt, monitor
        # A job starts with no context variables, so it could not find what was set at import.
        self._at_import = sentry_sdk.get_isolation_scope(), sentry_sdk.get_current_scope()

    def in_own_scope(self, run: Run) -> Iterator[None]:
        with _using(self._scopes_of(run)):
            self._check_in(run.id, run._metadata, "in_progress")
            yield
            self._check_in(run.id, run._metadata, "ok")

    def report_raised(self, run: Run, outcome: Outcome) -> None:
        """Report an attempt that raised, in the job's own process."""
        if (failure := certain_failure(run, outcome)) is None:
            return
        is_last = outcome.delay is None
        with _using(self._scopes_of(run)):
            if is_last or self._every_attempt:
                error, level = reportable_error(run), "error" if is_last else "warning"
                if error is None:
                    sentry_sdk.capture_event(_event_without_frames(run.task, failure, level))
                else:
                    sentry_sdk.capture_exception(error, level=level)
            if is_last:
                self._check_in(run.id, run._metadata, "error")

    def report_stored(self, row: JobRow, failure: Failure, _wait: float) -> None:
        """Report an error that only the supervisor saw, such as a crash."""
        is_last = row.state is State.FAILED
        if row.state is State.CANCELLED or not (is_last or self._every_attempt):
            return
        with _using(self._new_scopes(row.id, row.task, row.queue, row.attempt)):
            level = "error" if is_last else "warning"
            sentry_sdk.capture_event(_event_without_frames(row.task, failure, level))
            if is_last:
                self._check_in(row.id, JobMetadata.load(row.metadata), "error")

    def _scopes_of(self, run: Run) -> _Scopes:
        if _job_scopes.get((None,))[0] is not run:
            _job_scopes.set((run, self._new_scopes(run.id, run.task, run._job.queue, run.attempt)))
        return _job_scopes.get()[1]

    def _new_scopes(self, job_id: str, task: str, queue: str, attempt: int) -> _Scopes:
        isolation, current = (scope.fork() for scope in self._at_import)
        for scope in (isolation, current):
            scope.clear_breadcrumbs()
            scope.set_new_propagation_context()
        current.set_transaction_name(task, "task")
        for name, value in (("task", task), ("queue", queue), ("job_id", job_id)):
            isolation.set_tag(f"tarry.{name}", value)
        isolation.set_context(
            "job", {"id": job_id, "task": task, "queue": queue, "attempt": attempt}
        )
        return isolation, current

    def _check_in(self, job_id: str, metadata: JobMetadata, status: str) -> None:
        name = metadata.schedule
        if name is None or not self._monitor or (rule := self._rule(name)) is None:
            return
        # A schedule that was renamed with its task keeps its stored name, and so its monitor.
        if self._monitor is not True and not any(n in self._monitor for n in (name, rule.task)):
            return
        task = self._engine.tasks.get(rule.task)
        longest_run = task.policy.timeout if task and task.policy.attempts == 1 else None
        if config := monitor_config(rule, longest_run):
            # Every attempt and every process finds the same id, so one tick is one check-in.
            check_in_id = hashlib.sha256(job_id.encode()).hexdigest()[:32]
            capture_checkin(slug(name), check_in_id, status, monitor_config=config)

    def _rule(self, name: str) -> records.ScheduleRule | None:
        if declared := self._declared.by_name.get(name):
            return declared.rule
        with suppress(TarryError):  # a check-in must not fail the job
            if stored := records.read(self._engine.core.store, [name]).get(name):
                return stored.rule
        return None


@contextmanager
def _using(scopes: _Scopes) -> Iterator[None]:
    with use_isolation_scope(scopes[0]), use_scope(scopes[1]):
        yield


def _event_without_frames(task: str, failure: Failure, level: str) -> Any:
    return {
        "level": level,
        "exception": {"values": [{"type": failure.type, "value": failure.message}]},
        "fingerprint": ["tarry", task, failure.type],  # the message may differ for each job
    }


def _filter_event(event: Any, hint: Any) -> Any:
    """Drop the events that are made from our failure lines. Keep secrets out of the others."""
    run, record = CURRENT.get(None), hint.get("log_record")
    if run and run._engine not in _instrumented:
        return event
    is_failure = record and record.name == "tarry" and hasattr(record, ERROR_FIELD)
    if is_failure and any(record.task in engine.tasks for engine in _instrumented):
        return None
    if run is None:
        return event
    frames = [
        frame
        for part in ("exception", "threads")
        for value in event.get(part, {}).get("values", ())
        for frame in (value.get("stacktrace") or {}).get("frames", ())
    ]
    sends_variables = any("vars" in frame for frame in frames)
    if has_secrets(run):  # from every frame, because a secret can be copied under any name
        for frame in frames:
            frame.pop("vars", None)
    if sends_variables and (arguments := _visible_arguments(run)):
        contexts = event.setdefault("contexts", {})
        contexts["job"] = {**contexts.get("job", {}), "arguments": arguments}
    return event


def _visible_arguments(run: Run) -> dict[str, Any]:
    core, hidden = run._engine.core, {*run._metadata.hidden, *run._task.policy.hidden}
    if core.cipher.active or ALL_ARGUMENTS in hidden:
        return {}
    with suppress(TarryError, msgspec.DecodeError):
        stored = without_mark(bytes(payload.unpack(core, run._job.payload).args))
        arguments = msgspec.json.decode(stored, type=dict[str, Any])
        return {name: value for name, value in arguments.items() if name not in hidden}
    return {}

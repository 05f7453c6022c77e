"""OpenTelemetry: a span for each enqueue and for each attempt, linked to one another."""

import asyncio
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, SpanKind, StatusCode, TracerProvider

from tarry._app import App
from tarry._core.carried import UNSET
from tarry._errors import ConfigError
from tarry._guards.rules import leaves
from tarry._jobs.api.run import Run
from tarry._jobs.model.control import Snooze, Suspended
from tarry._jobs.model.failure import Failure
from tarry._jobs.runtime.error_privacy import is_decode_error
from tarry._jobs.state.lifecycle import worker_of

__all__ = ["instrument"]

# The headers, such as traceparent, with which the running job was enqueued.
_headers: ContextVar[dict[str, str]] = ContextVar("otel")
# A running job doesn't know its queue. So a queue other than the task's own is sent as a header.
_QUEUE_HEADER = "tarry-queue"


def instrument(
    app: App, *, tracer_provider: TracerProvider | None = None, same_trace: bool = False
) -> None:
    """Make a `create` span for each enqueue, and a `process` span for each attempt.

    Call this in the module that makes the app, so that web processes and workers both run it.

    Args:
        app: The app to trace.
        tracer_provider: The provider that makes the spans. The default is the global one.
        same_trace: If true, each attempt joins the trace that enqueued it. By default it starts
            a new trace, which has a link to that one.

    Raises:
        ConfigError: The app is already instrumented.

    Example:
        app = tarry.App()
        instrument(app)
    """
    if _headers.name in app._core.carried.variables:
        raise ConfigError("this app is already instrumented")
    tracer = trace.get_tracer("tarry", version("tarry"), tracer_provider)

    def own_queue(task: str) -> str | None:
        definition = app._engine.tasks.get(task)
        return definition.policy.queue if definition else None

    def make_headers(task: str | None, queue: str | None) -> Any:
        headers: dict[str, str] = {}
        if task and trace.get_current_span().get_span_context().is_valid:
            attributes = _attributes("create", task, queue)
            with tracer.start_as_current_span(
                f"create {task}", None, SpanKind.PRODUCER, attributes
            ):
                propagate.inject(headers)
        else:
            propagate.inject(headers)  # there may be baggage without a trace
        if task and queue and queue != own_queue(task):
            headers[_QUEUE_HEADER] = queue
        return headers or UNSET

    def trace_attempt(run: Run) -> Iterator[None]:
        headers = _headers.get({})
        sent = propagate.extract(headers, context.Context())
        origin = trace.get_current_span(sent).get_span_context()
        attributes = _attributes(
            "process", run.task, headers.get(_QUEUE_HEADER) or own_queue(run.task)
        )
        attributes |= {"messaging.message.id": run.id, "tarry.attempt": run.attempt}
        if worker := worker_of(run._token):
            attributes["messaging.client.id"] = worker
        span = tracer.start_span(
            f"process {run.task}",
            sent if same_trace else context.Context(),
            SpanKind.CONSUMER,
            attributes,
            [Link(origin)] if origin.is_valid else [],
        )
        token = context.attach(trace.set_span_in_context(span, sent))
        try:
            yield
        except Snooze:
            span.set_attribute("tarry.snoozed", True)
            raise
        except BaseException as error:
            if all(isinstance(leaf, Suspended) for leaf in leaves(error)):
                span.set_attribute("tarry.suspended", True)
            elif isinstance(error, asyncio.CancelledError) and run.cancelled:
                span.set_attribute("tarry.cancelled", True)
            else:
                _record_error(span, error)
            raise
        finally:
            context.detach(token)
            span.end()

    app._core.carried.add(_headers, dict[str, str], keyed=False, source=make_headers)
    app._engine.middleware.insert(0, trace_attempt)  # first, so the span covers other middleware


def _attributes(operation: str, task: str, queue: str | None) -> dict[str, str | int]:
    return {
        "messaging.system": "tarry",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "tarry.task": task,
        **({"messaging.destination.name": queue} if queue else {}),
    }


def _record_error(span: trace.Span, error: BaseException) -> None:
    # Not span.record_exception: the traceback of a validation error would show the arguments.
    failure, name = Failure.of(error, trace=not is_decode_error(error)), _class_name(type(error))
    span.set_status(StatusCode.ERROR, str(failure))
    span.set_attribute("error.type", name)
    details = {"exception.type": name, "exception.message": failure.message}
    if failure.traceback:
        details["exception.stacktrace"] = failure.traceback
    span.add_event("exception", details)


def _class_name(kind: type) -> str:
    """The name with its module. tarry's own errors have none, because their modules are private."""
    if kind.__module__ == "builtins" or kind.__module__.startswith("tarry._"):
        return kind.__qualname__
    return f"{kind.__module__}.{kind.__qualname__}"

"""OpenTelemetry: a span for each enqueue and each attempt, linked to one another."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, SpanKind, StatusCode, TracerProvider

from tarry._app import App
from tarry._core.carried import UNSET
from tarry._errors import ConfigError
from tarry._jobs.execute import is_hopeless
from tarry._jobs.notes import Failure
from tarry._jobs.run import Run
from tarry._jobs.signals import Snooze

__all__ = ["instrument"]

# The headers, such as traceparent, with which the running job was enqueued.
_headers: ContextVar[dict[str, str]] = ContextVar("otel")


def instrument(
    app: App, *, tracer_provider: TracerProvider | None = None, same_trace: bool = False
) -> None:
    """Trace the app's jobs. Each attempt starts a trace, or with `same_trace` joins the enqueuer's.

    Call it where the app is made, so that web processes and workers both have it.
    """
    if _headers.name in app._core.carried.variables:
        raise ConfigError("this app is instrumented already")
    tracer = trace.get_tracer("tarry", tracer_provider=tracer_provider)

    def headers(task: str | None) -> Any:
        found: dict[str, str] = {}
        if task and trace.get_current_span().get_span_context().is_valid:
            attributes = _attributes("create", task)
            with tracer.start_as_current_span(
                f"create {task}", None, SpanKind.PRODUCER, attributes
            ):
                propagate.inject(found)
        else:
            propagate.inject(found)  # there may be baggage without a trace
        return found or UNSET

    def traced(run: Run) -> Iterator[None]:
        sent = propagate.extract(_headers.get({}), context.Context())
        origin = trace.get_current_span(sent).get_span_context()
        span = tracer.start_span(
            f"process {run.task}",
            sent if same_trace else context.Context(),
            SpanKind.CONSUMER,
            _attributes("process", run.task)
            | {"messaging.message.id": run.id, "tarry.attempt": run.attempt},
            [Link(origin)] if origin.is_valid else [],
        )
        token = context.attach(trace.set_span_in_context(span, sent))
        try:
            yield
        except Snooze:
            span.set_attribute("tarry.snoozed", True)
            raise
        except BaseException as error:
            _record(span, error)
            raise
        finally:
            context.detach(token)
            span.end()

    app._core.carried.add(_headers, dict[str, str], keyed=False, source=headers)
    app._engine.middleware.insert(0, traced)  # outermost, so that other middleware is in the span


def _attributes(operation: str, task: str) -> dict[str, str | int]:
    return {
        "messaging.system": "tarry",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "tarry.task": task,
    }


def _record(span: trace.Span, error: BaseException) -> None:
    failure = Failure.of(error, trace=not is_hopeless(error))  # as the job's own record has it
    span.set_status(StatusCode.ERROR, str(failure))
    span.set_attribute("error.type", failure.type)
    span.add_event(
        "exception",
        {
            "exception.type": failure.type,
            "exception.message": failure.message,
            "exception.stacktrace": failure.traceback,
        },
    )

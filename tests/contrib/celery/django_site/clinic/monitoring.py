"""Sentry and OpenTelemetry, set up as their manuals say. Both write to the test's journal."""

import sentry_sdk
from celery import signals
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from tests.support.cluster import note


class SentryJournal(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            error = event.get("exception", {}).get("values", [{}])[-1].get("type")
            task = event.get("extra", {}).get("celery-job", {}).get("task_name")
            note("sentry", error=error, task=task, trace=event["contexts"]["trace"]["trace_id"])


class SpanJournal(SpanProcessor):
    def on_end(self, span):
        note("span", name=span.name, trace=f"{span.context.trace_id:x}")


@signals.celeryd_init.connect
def start_sentry(**_):
    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        transport=SentryJournal,
        integrations=[CeleryIntegration()],
        auto_enabling_integrations=False,
    )


@signals.worker_process_init.connect
def start_tracing(**_):
    provider = TracerProvider()
    provider.add_span_processor(SpanJournal())
    trace.set_tracer_provider(provider)
    CeleryInstrumentor().instrument()

"""What the project's web process does."""

import contextlib

import django

django.setup()

import sentry_sdk  # noqa: E402
from celery import chord  # noqa: E402
from clinic import monitoring  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.db import transaction  # noqa: E402
from django_celery_beat.models import IntervalSchedule, PeriodicTask  # noqa: E402
from django_celery_results.models import TaskResult  # noqa: E402
from opentelemetry import trace  # noqa: E402
from visits.models import Visit  # noqa: E402
from visits.tasks import add_up, bill, refuse  # noqa: E402

from tests.support.cluster import note, wait_at  # noqa: E402

call_command("migrate", run_syncdb=True, verbosity=0)
monitoring.start_sentry()
monitoring.start_tracing()

with contextlib.suppress(ZeroDivisionError), transaction.atomic():
    bill.delay_on_commit(-1)
    raise ZeroDivisionError
with transaction.atomic():
    visits = [Visit.objects.create(fee=fee).pk for fee in (10, 20, 30)]
    bill.delay_on_commit(visits[0])
note("migrated")
wait_at("worker")

every = IntervalSchedule.objects.create(every=1, period="seconds")
PeriodicTask.objects.create(name="reminders", task="visits.tasks.remind", interval=every)

with trace.get_tracer(__name__).start_as_current_span("request"):
    result = chord([bill.s(visit) for visit in visits])(add_up.s())
    total = result.get(60, interval=0.05)
refused = chord([bill.s(visit) for visit in visits])(refuse.s())
error = refused.get(60, interval=0.05, propagate=False)

note(
    "used",
    total=total,
    error=repr(error),
    rows=list(TaskResult.objects.filter(task_id=result.id).values_list("task_name", "result")),
    sentry_trace=sentry_sdk.get_traceparent().partition("-")[0],
)

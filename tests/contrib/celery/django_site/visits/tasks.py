from celery import shared_task
from clinic import monitoring  # noqa: F401
from django.db import connection

from tests.support.cluster import note
from visits.models import Visit


@shared_task
def bill(visit_id):
    note("bill", visit=visit_id, had_connection=connection.connection is not None)
    return Visit.objects.get(pk=visit_id).fee


@shared_task
def add_up(fees):
    return sum(fees)


@shared_task
def refuse(fees):
    raise PermissionError(f"{sum(fees)} is over the limit")


@shared_task
def remind():
    note("remind")

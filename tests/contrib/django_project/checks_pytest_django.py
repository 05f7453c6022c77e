"""Tests as a project writes them for pytest-django."""

import pytest
from clinic import tasks
from clinic.models import Patient
from django.db import transaction

from tarry.contrib.django import app


@pytest.mark.parametrize("turn", [1, 2])
def test_no_job_is_left_from_another_test(turn):
    assert app.counts() == {}
    tasks.who.enqueue()


@pytest.mark.parametrize("database", ["db", "transactional_db"])
def test_inline_follows_the_transaction(tarry_inline, database, request):
    request.getfixturevalue(database)
    with transaction.atomic():
        job = tasks.greet.enqueue(Patient.objects.create(name="Ann"))
        assert job.status().state == "ready"
    assert job.result(0) == "Hello, Ann"


def test_a_job_outside_atomic_runs_at_once(db, tarry_inline):
    assert tasks.greet.enqueue(Patient.objects.create(name="Ann")).result(0) == "Hello, Ann"

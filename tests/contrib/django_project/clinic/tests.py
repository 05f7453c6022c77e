"""The project's own tests, for `manage.py test`."""

from django.db import connection
from django.test import TestCase

from clinic import tasks
from clinic.models import Patient
from tarry.contrib.django import app
from tarry.testing import drain, inline, isolated


class Greetings(TestCase):
    def test_a_job_sees_the_tests_uncommitted_rows(self):
        job = tasks.greet.enqueue(Patient.objects.create(name="Ann"))
        drain(app)
        assert job.result(0) == "Hello, Ann"
        assert Patient.objects.count() == 1

    def test_inline_and_explicit_connections(self):
        ann = Patient.objects.create(name="Ann")
        with isolated(app), inline(app):
            joined = tasks.greet.using(connection=connection).enqueue(ann)
            assert tasks.greet.enqueue(ann).result(0) == joined.result(0) == "Hello, Ann"

    def test_a_forgotten_job_goes_nowhere(self):
        job = tasks.who.enqueue()
        assert job.status().state == "ready"
        assert tasks.menu() == "menu of None"
        assert app.files.save(b"x").open().read() == b"x"

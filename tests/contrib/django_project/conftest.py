"""Django's settings hold for a whole process, so test_django.py runs checks_*.py in new ones."""

import pytest


@pytest.fixture(scope="session")
def tables():
    from django.core.management import call_command

    for database in ("default", "archive"):
        call_command("migrate", run_syncdb=True, database=database, verbosity=0)


@pytest.fixture
def app(tables):
    from tarry.contrib.django import app
    from tarry.testing import drain

    yield app
    drain(app)

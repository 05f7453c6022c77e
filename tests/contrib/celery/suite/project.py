"""The worker's app, with the settings that Celery's tests give to their own worker."""

import importlib

from celery import Celery
from celery.contrib.testing.app import DEFAULT_TEST_CONFIG

import tarry.contrib.celery  # noqa: F401
from tests.contrib.celery.suite import ports  # noqa: F401

app = Celery("celery.tests", include=["celery.contrib.testing.tasks"])  # the environment has URLs
app.conf.update(DEFAULT_TEST_CONFIG, result_extended=True, task_create_missing_queues=False)
app.register_task(importlib.import_module("t.integration.tasks").ClassBasedAutoRetryTask)

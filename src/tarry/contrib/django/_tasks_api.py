"""Django's tasks API: `django.tasks`, or before Django 6.0 the django-tasks package."""

import json
from typing import TYPE_CHECKING, Any

import django

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import base, exceptions, signals, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.utils.json import normalize_json
else:
    from django_tasks import base, exceptions, signals, task_backends
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.utils import normalize_json

__all__ = ["BaseTaskBackend", "base", "exceptions", "signals", "task_backends", "through_json"]


def through_json(value: Any) -> Any:
    """The value after a round trip through JSON, which is what Django promises its tasks."""
    return json.loads(json.dumps(normalize_json(value)))

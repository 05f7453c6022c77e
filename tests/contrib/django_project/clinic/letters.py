"""Tasks written for Django's own API, in a module that only settings.TARRY names."""

import json

import django

from clinic.models import Patient

if django.VERSION >= (6, 0):
    from django.tasks import exceptions, signals, task
else:
    from django_tasks import exceptions, signals, task

__all__ = ["exceptions", "signals"]


@task(queue_name="letters", priority=5)
def address(names, *, greeting="Dear"):
    return tuple(f"{greeting} {name}" for name in names)


@task
async def count(name):
    return await Patient.objects.filter(name=name).acount()


@task
def parse(text):
    return json.loads(text)


@task(backend="patient", takes_context=True)
def persist(context):
    if context.attempt < 3:
        raise OSError("not yet")
    return context.task_result.id


@task
def leave():
    raise SystemExit(1)


@task
def forward(text):
    return parse.enqueue(text).id

"""The app, and how its jobs and producers write to the journal."""

import asyncio
import contextlib
import os
import threading
import traceback

import tarry
from tarry._jobs.model.control import Suspended
from tests.chaos.database import Database, DatabaseDown
from tests.chaos.journal import new_name, note
from tests.chaos.settings import TIMEOUT

app = tarry.App(timeout=TIMEOUT)
DATABASE = os.environ.get("CHAOS_DATABASE")
OUTAGES = (tarry.StoreUnavailable, DatabaseDown)
_local = threading.local()


class PlannedError(Exception):
    """An error that is part of the workload."""


_EXPECTED = (*OUTAGES, PlannedError, tarry.Abort, tarry.LeaseLost, tarry.LockTimeout, Suspended)


def task(**options):
    # Outages use up attempts, and must not be what fails a job.
    return lambda function: app.task(
        function, name=function.__name__, attempts=1000, backoff=0.2, **options
    )


def database():
    if not hasattr(_local, "database"):
        _local.database = Database(DATABASE)
    return _local.database


@contextlib.contextmanager
def running(**facts):
    """Journal a run. Its name goes into all that it writes, so the store shows whose write won."""
    run, name = tarry.current(), new_name()
    note("start", run=name, job=run.id, task=run.task, token=run._token, facts=facts)
    try:
        yield name
    except BaseException as error:
        interrupted = run.cancelled and isinstance(error, asyncio.CancelledError)
        if not interrupted and not isinstance(error, _EXPECTED):
            note("unexpected_error", text=traceback.format_exc())
        note("end", run=name, error=type(error).__name__)
        raise
    note("end", run=name, error=None)


def end_as_planned(ending, name):
    """End a run as its producer planned."""
    if ending == "fail":
        raise tarry.Abort(name)
    if ending == "retry" and tarry.current().attempt == 1:
        raise PlannedError(name)
    return name


def step(name, label):
    def body() -> str:
        note("write", run=name, kind="step", step=label)
        return name

    value = tarry.current().step(label, body)
    note("stepped", run=name, step=label, value=value)


def complete(name):
    run = tarry.current()
    with database().transaction() as connection:
        database().insert("effects", run.id, name)
        note("write", run=name, kind="completion")
        run.complete(connection=connection, result=name)


class Request:
    """One call of a producer that enqueues jobs. The jobs have its name as their `owner`."""

    def __init__(self, kind, size, **plan):
        self.name = new_name()
        note("request", request=self.name, kind=kind, size=size, **plan)

    def call(self, task, *args, **options):
        return task.using(owner=self.name, **options).prepare(*args)

    def enqueue(self, calls, **options):
        return self.acknowledge(app.enqueue_many(calls, **options))

    def acknowledge(self, jobs):
        ids, duplicate = [job.id for job in jobs], any(job.duplicate for job in jobs)
        note("ack", request=self.name, jobs=ids, duplicate=duplicate)
        return jobs

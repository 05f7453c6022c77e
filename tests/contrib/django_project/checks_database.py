"""On each kind of database."""

import asyncio
import contextlib
import threading

import pytest
from asgiref.sync import sync_to_async
from clinic import letters, tasks
from clinic.models import Bed, Patient, Visit
from django.contrib.auth.models import User
from django.db import connection, connections, transaction

import tarry
from tarry.contrib.django import enqueue_after_commit
from tarry.testing import drain


class Undo(Exception):
    pass


@contextlib.contextmanager
def rolled_back(using=None):
    with contextlib.suppress(Undo), transaction.atomic(using):
        yield
        raise Undo


def ready(app):
    return len(list(app.jobs(state="ready")))


def test_djangos_migrate_makes_the_tables(tables):
    assert "tarry_jobs" in connection.introspection.table_names()


def test_an_enqueue_inside_atomic_commits_with_it(app):
    with transaction.atomic():
        job = tasks.greet.enqueue(Patient.objects.create(name="Ann"))
        assert ready(app) == 0
    drain(app)
    assert job.result(0) == "Hello, Ann"


def test_a_rollback_drops_jobs_however_they_were_enqueued(app):
    with rolled_back():
        call = tasks.greet.prepare(Patient.objects.create(name="Bo"))
        tasks.who.enqueue()
        app.send("unknown")
        app.enqueue_many([call, call])
        app.chain(call, call)
        app.batch([call], then=call)
        letters.parse.enqueue("1")
    assert [status for status in app.jobs() if not status.ended] == []


def test_a_transaction_can_refresh_the_result_that_it_enqueued(app):
    with transaction.atomic():
        kept = letters.parse.enqueue("1")
        with rolled_back():
            dropped = letters.parse.enqueue("2")
            dropped.refresh()
        assert letters.parse.get_result(kept.id).args == ["1"]
        with pytest.raises(letters.exceptions.TaskResultDoesNotExist):
            dropped.refresh()
    drain(app)
    with transaction.atomic():
        kept.refresh()
    assert kept.return_value == 1


def test_a_savepoint_decides_about_its_own_jobs(app):
    with transaction.atomic():
        kept = tasks.greet.enqueue(Patient.objects.create(name="Cy"))
        with rolled_back():
            tasks.greet.enqueue(Patient.objects.create(name="Di"))
    assert [status.id for status in drain(app)] == [kept.id]


def test_another_databases_commit_is_waited_for_on_request(app):
    with rolled_back("archive"):
        enqueue_after_commit(tasks.awho.prepare(), using="archive")
    with transaction.atomic("archive"):
        enqueue_after_commit(tasks.awho.prepare(), tasks.awho.prepare(), using="archive")
        with pytest.raises(tarry.InvalidArgument, match=r"prepare\(\)"):
            enqueue_after_commit(tasks.awho, using="archive")
        assert ready(app) == 0
    assert ready(app) == 2
    enqueue_after_commit(tasks.awho.prepare())
    assert ready(app) == 3


def test_complete_makes_a_jobs_effect_happen_once(app):
    job = tasks.admit.enqueue("Eve")
    drain(app, retry_now=True)
    assert (job.status().state, job.status().attempt) == ("succeeded", 2)
    assert Patient.objects.filter(name="Eve").count() == 1


@pytest.mark.parametrize("task", [tasks.greet, tasks.agreet], ids=["sync", "async"])
def test_a_model_is_loaded_afresh_and_past_its_managers_filter(app, task):
    patient = Patient.objects.create(name="Flo")
    job = task.enqueue(patient)
    Patient.objects.filter(pk=patient.pk).update(name="hidden")
    by_key = app.send(task.name, {"patient": patient.pk})
    drain(app)
    assert job.result(0) == by_key.result(0) == "Hello, hidden"


def test_a_deleted_row_follows_the_missing_policy(app):
    patient = Patient.objects.create(name="Gus")
    tasks.greet.enqueue(patient), tasks.agreet.enqueue(patient)
    patient.delete()
    assert [status.state for status in drain(app)] == ["cancelled", "failed"]


def test_uuid_and_composite_keys_come_back(app):
    visit, doctor = Visit.objects.create(), User.objects.create(username="doctor")
    job = tasks.describe.enqueue(visit, [Bed.objects.create(ward="A", number=1)], doctor)
    drain(app)
    assert job.result(0) == [str(visit.pk), "A1", "doctor"]


def test_an_instance_that_a_job_could_not_find_is_refused(app):
    with pytest.raises(tarry.InvalidArgument, match=r"'visit'.*save or flush it first"):
        tasks.describe.enqueue(Visit(), [], User())
    with pytest.raises(tarry.InvalidArgument, match="in the database 'archive'"):
        tasks.greet.enqueue(Patient.objects.using("archive").create(name="Hal"))


def current_connection():
    Patient.objects.exists()
    return connections["default"]


def test_a_job_leaves_no_connection_open_unless_the_project_keeps_them(app, monkeypatch):
    used = []
    task = app.task(lambda: used.append(current_connection().connection), name="query")
    with app.worker(threads=1):
        for age in (0, 0, None, None):
            monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", age)
            task.enqueue().result(60)
    assert [used.index(each) for each in used] == [0, 1, 2, 2]


@pytest.mark.skipif(connection.vendor == "sqlite", reason="it has no link to lose")
def test_a_kept_connection_that_has_died_is_replaced(app, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", None)
    ask, end = "SELECT CONNECTION_ID()", "KILL %s"
    if connection.vendor == "postgresql":
        ask, end = "SELECT pg_backend_pid()", "SELECT pg_terminate_backend(%s, 30000)"

    @app.task(backoff=0)
    def session_id() -> int:
        with connection.cursor() as cursor:
            cursor.execute(ask)
            return cursor.fetchone()[0]

    with app.worker(threads=1), connection.cursor() as cursor:
        cursor.execute(end, [first := session_id.enqueue().result(60)])
        assert session_id.enqueue().result(60) != first


def test_async_jobs_query_side_by_side_and_close_their_connections(app):
    both, used = threading.Barrier(2, timeout=60), []

    def query():
        used.append(current_connection())
        both.wait()

    @app.task(attempts=1)
    async def meet() -> None:
        await sync_to_async(query)()

    with app.worker(threads=2):
        for job in app.enqueue_many([meet.prepare(), meet.prepare()]):
            job.result(90)
    assert [wrapper.connection for wrapper in used] == [None, None]


def test_async_code_enqueues(app):
    job = asyncio.run(tasks.greet.aenqueue(Patient.objects.create(name="Ida")))
    drain(app)
    assert job.result(0) == "Hello, Ida"

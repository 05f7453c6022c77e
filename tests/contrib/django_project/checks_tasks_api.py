"""Django's own tasks API."""

import asyncio
import json
from datetime import timedelta

import pytest
from clinic import letters
from clinic.letters import exceptions, signals
from clinic.models import Patient
from django.utils import timezone

import tarry
from tarry.testing import drain


def test_a_task_runs_and_its_result_can_be_fetched(app):
    result = letters.address.enqueue(("Ann", "Bo"), greeting="Hi")
    assert (result.status, result.args, result.attempts) == ("READY", [["Ann", "Bo"]], 0)
    [status] = drain(app)
    assert (status.task, status.queue, status.priority) == ("clinic.letters.address", "letters", 5)
    result.refresh()
    for each in (result, letters.address.get_result(result.id)):
        assert (each.status, each.return_value) == ("SUCCESSFUL", ["Hi Ann", "Hi Bo"])
        assert (each.kwargs, each.attempts) == ({"greeting": "Hi"}, 1)
        assert each.enqueued_at <= each.started_at <= each.finished_at


def test_an_async_task_uses_the_orm(app):
    Patient.objects.create(name="Counted")
    result = asyncio.run(letters.count.aenqueue("Counted"))
    drain(app)
    assert asyncio.run(letters.count.aget_result(result.id)).return_value == 1


def test_a_deferred_task_waits_and_a_cancelled_one_has_failed(app):
    later = timezone.now() + timedelta(hours=1)
    result = letters.parse.using(run_after=later, priority=-3, queue_name="slow").enqueue("1")
    assert drain(app) == []
    assert abs(app.job(result.id).status().run_at - later) < timedelta(milliseconds=1)
    fetched = letters.parse.get_result(result.id)
    assert (fetched.status, fetched.task.priority, fetched.task.queue_name) == ("READY", -3, "slow")
    assert fetched.task.run_after == later
    app.job(result.id).cancel()
    result.refresh()
    assert (result.status, result.errors[0].exception_class) == ("FAILED", tarry.JobCancelled)


def test_a_failure_is_final_and_names_its_class(app):
    result = letters.parse.enqueue("{")
    drain(app, retry_now=True)
    result.refresh()
    [error] = result.errors
    assert (result.status, error.exception_class) == ("FAILED", json.JSONDecodeError)
    assert "in parse" in error.traceback


def test_a_backends_options_give_retries_which_the_context_counts(app):
    result = letters.persist.enqueue()
    drain(app, retry_now=True)
    result.refresh()
    assert (result.return_value, result.attempts) == (result.id, 3)
    assert [error.exception_class for error in result.errors] == [OSError, OSError]
    assert result.enqueued_at <= result.started_at < result.last_attempted_at


def test_a_task_on_another_backend_gets_that_backends_options_and_queues(app):
    patient = letters.parse.using(backend="patient").enqueue("{")
    hasty = letters.persist.using(backend="default", queue_name="only on default").enqueue()
    drain(app, retry_now=True)
    patient, hasty = letters.parse.get_result(patient.id), letters.persist.get_result(hasty.id)
    assert (patient.attempts, patient.backend, patient.task.backend) == (3, "patient", "patient")
    assert (hasty.attempts, hasty.backend) == (1, "default")
    assert [error.exception_class for error in hasty.errors] == [OSError]


def test_overrides_are_not_passed_on_to_the_jobs_that_a_job_enqueues(app):
    result = letters.forward.using(backend="patient", run_after=timezone.now()).enqueue("1")
    drain(app)
    result.refresh()
    inner = letters.parse.get_result(result.return_value)
    assert (inner.backend, inner.task.run_after) == ("default", None)


def test_djangos_signals_are_sent(app):
    heard = []

    def hear(signal, task_result, **_):
        heard.append((signal, task_result.status, len(task_result.errors)))

    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        signal.connect(hear)
    for text, status, errors in (("1", "SUCCESSFUL", 0), ("{", "FAILED", 1)):
        heard.clear()
        letters.parse.enqueue(text)
        drain(app)
        assert heard == [
            (signals.task_enqueued, "READY", 0),
            (signals.task_started, "RUNNING", 0),
            (signals.task_finished, status, errors),
        ]
    letters.leave.enqueue()
    drain(app)
    assert heard[-1] == (signals.task_finished, "FAILED", 1)


def test_what_is_not_this_tasks_result_is_refused(app):
    for id in ("nonsense", "", 7, app.send("clinic.tasks.awho").id):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            letters.parse.get_result(id)
    with pytest.raises(exceptions.TaskResultMismatch):
        letters.address.get_result(letters.parse.enqueue("1").id)
    with pytest.raises(TypeError, match="Unsupported type"):
        letters.parse.enqueue(timezone.now())

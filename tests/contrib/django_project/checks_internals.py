"""The adapter around Django's private details, against the Django that is installed."""

from clinic import letters
from django.test.utils import setup_test_environment, teardown_test_environment

from tarry.contrib.django._django_internals import copy_task, is_test_run, update_result


def test_a_test_run_is_recognised():
    assert not is_test_run()
    setup_test_environment()
    try:
        assert is_test_run()
    finally:
        teardown_test_environment()
    assert not is_test_run()


def test_a_results_return_value_can_be_set(app):
    result = letters.parse.enqueue("1")
    update_result(result, return_value=7, status="SUCCESSFUL")
    assert result.return_value == 7


def test_a_task_can_be_copied_with_a_queue_that_is_no_longer_allowed():
    assert copy_task(letters.persist, queue_name="removed").queue_name == "removed"
    assert letters.persist.queue_name == "default"

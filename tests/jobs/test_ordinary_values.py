"""Values of format 2 in each place where a job has a value."""

from contextvars import ContextVar, copy_context
from datetime import date, datetime
from decimal import Decimal

import pytest

import tarry
from tarry.testing import drain
from tests.codec.samples import Cat

pytestmark = pytest.mark.logic

VALUE = (Decimal("9.90"), {date(2030, 1, 31): Cat("a")}, datetime(2030, 1, 31, 9))


def test_an_argument_a_carried_value_a_step_and_a_result_keep_their_types(app):
    carried, made = ContextVar("carried"), []
    app.carry(carried, object)

    @app.task(attempts=2, backoff=0)
    def work(argument):
        step = tarry.current().step("make", lambda: made.append(1) or VALUE)
        if tarry.current().attempt == 1:
            raise OSError
        return argument, carried.get(), step

    job = copy_context().run(lambda: carried.set(VALUE) and work.enqueue(VALUE))
    drain(app)
    assert (repr(job.result(0)), made) == (repr((VALUE,) * 3), [1])
    assert job.status().args == {"argument": VALUE}


def test_a_process_that_does_not_know_the_task_reads_its_arguments(app):
    assert app.send("elsewhere", {"at": VALUE[2]}).status().args == {"at": VALUE[2]}

"""An admission can be repeated, because its reply may be lost."""

import pytest

import tarry
from tarry._jobs.runtime.admission import admit
from tarry.testing import Clock

pytestmark = [pytest.mark.logic, pytest.mark.stores("memory")]


def test_a_job_that_a_rate_has_blocked_is_not_admitted_by_a_repeat(app):
    app.task(lambda: None, name="call", rate=tarry.Rate(1, 60), timeout=30)
    producer, engine = tarry.App("memory://"), app._engine
    producer._core.opened = store = app._core.store
    for _ in range(2):
        producer.send("call")
    first, second = store.claim("default", 2, "worker/1", "paused")
    assert admit(engine, [first], "worker/1").isolated == [first]
    assert admit(engine, [second], "worker/1").isolated == []

    Clock(app).advance(61)

    assert admit(engine, [second], "worker/1").isolated == []

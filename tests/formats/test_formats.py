"""What each format version stored still opens, whole, and its jobs still run."""

import ast
import contextlib
from pathlib import Path

import pytest

import tarry
from tests.formats import dumps, sample, second
from tests.formats.sample import VISIT
from tests.support import backends
from tests.support.jobs import reaches
from tests.support.waiting import until


@contextlib.contextmanager
def restored(version, kind):
    data = ast.literal_eval((Path(__file__).parent / version / f"{kind}.txt").read_text("utf-8"))
    with backends.backend(kind) as fresh:
        dumps.restore(kind, fresh, data)
        opened = sample.application(fresh.url, writing=False, keys=[sample.KEY])
        with contextlib.closing(opened.app):
            yield opened, data


@pytest.mark.slow
@pytest.mark.stores("sqlite", "postgres", "mysql", "redis")
def test_version_1_opens_and_its_jobs_run(kind):
    with restored("v1", kind) as (old, data):
        check_first_version(old, data)


@pytest.mark.slow
@pytest.mark.stores(*sample.KINDS)
def test_version_2_opens_and_its_jobs_run(kind):
    with restored("v2", kind) as (old, data):
        check_first_version(old, data)
        with old.app.worker(), contextlib.ExitStack() as stack:
            stack.callback(sample.tenant.reset, sample.tenant.set("north"))
            second.check(old.app, old.later, {n: old.app.job(i) for n, i in data["jobs"].items()})


def check_first_version(old, data):
    app = old.app
    jobs = {name: app.job(job_id) for name, job_id in data["jobs"].items()}
    for state in tarry.State:
        assert jobs[state].status().state == state
        assert jobs[state].id in [status.id for status in app.jobs(state=state)]
    assert [status.result for status in app.jobs(owner="user-7")] == [VISIT]
    assert "fails after its step" in jobs["failed"].status().errors[0].message
    assert app.queue("paused").is_paused()
    assert [(s.name, s.paused) for s in app.schedules.all()] == [("yearly", True)]
    with app.lock("payroll") as lease:
        assert lease.token > data["lock"]
    assert old.cached("north") == "the writer"
    app.cache.invalidate_tag("wards")
    assert old.cached("north") == "the reader"
    with contextlib.ExitStack() as stack:
        stack.callback(sample.tenant.reset, sample.tenant.set("north"))
        assert old.single.enqueue(1).id == jobs["unique"].id

    app.queue("paused").resume()
    jobs["failed"].replay()
    jobs["cancelled"].replay()
    jobs["tick"] = app.schedules.trigger("yearly")
    expected = {
        **dict.fromkeys(["ready", "cancelled", "encrypted", "tick"], VISIT),
        "failed": "the writer",
        "running": None,
        "waiting": [VISIT],
        "file": b"bank,file\n",
        "unique": 1,
        "held": 2,
    }
    with app.worker(lease=2):
        assert {name: jobs[name].result(60) for name in expected} == expected
        assert app.find_batch(data["batch"]).jobs()[0].result(60) == VISIT
        until(lambda: len(list(app.jobs(task="follow", state="succeeded"))) == 2)
        reaches(jobs["scheduled"], "scheduled")

import asyncio
from datetime import date

import pytest

import tarry
from tarry.testing import drain
from tests.support.jobs import reaches, totals
from tests.support.waiting import until

pytestmark = pytest.mark.logic


class Ward:
    """A task that records its runs, and fails for the names in `broken`."""

    def __init__(self, app):
        self.ran, self.broken = [], set()

        @app.task(attempts=1)
        def visit(name: str) -> str:
            self.ran.append(name)
            assert name not in self.broken
            return name + "".join(tarry.current().upstream)

        self.visit = visit


@pytest.mark.integration
def test_a_diamond_runs_in_order_and_passes_results_down(app):
    visit = Ward(app).visit
    top = visit.enqueue("a")
    left, right = (visit.using(after=top).enqueue(name) for name in "bc")
    bottom = visit.using(after=[right, left.id]).enqueue("d")
    assert bottom.status().reason == "waiting for the jobs that it comes after"
    with app.worker():
        assert bottom.result(60) == "dcaba"
        assert visit.using(after=[top]).enqueue("e").result(60) == "ea"


def test_a_job_can_follow_one_that_is_already_running(app):
    @app.task
    def first() -> date:
        second.using(after=tarry.current().id).enqueue()
        return date(2027, 1, 5)

    @app.task
    def second() -> int:
        return tarry.current().upstream[0].day

    first.enqueue()
    assert [status.result for status in drain(app)] == [date(2027, 1, 5), 5]


@pytest.mark.integration
def test_a_failure_cancels_the_chain_and_its_replay_revives_it(app):
    ward = Ward(app)
    ward.broken = {"b"}
    _, b, c, d = app.chain(*map(ward.visit.prepare, "abcd"))
    dropped = ward.visit.using(after=b).enqueue("x")
    dropped.cancel()
    with app.worker():
        reaches(d, "cancelled")
        assert c.status().reason == f"upstream job {b.id} failed"
        assert ward.visit.using(after=b).enqueue("late").status().state == "cancelled"
        with pytest.raises(tarry.InvalidState, match="replay that one"):
            c.replay()

        ward.broken = set()
        b.replay()
        reaches(d, "succeeded")
        until(lambda: totals(app) == {"succeeded": 5, "cancelled": 1})
    assert d.result() == "dcba"
    assert dropped.status().state == "cancelled"


def test_a_dependant_is_revived_only_when_no_upstream_is_broken(local):
    ward = Ward(local)
    ward.broken = {"a", "b"}
    a, b = ward.visit.enqueue("a"), ward.visit.enqueue("b")
    both = ward.visit.using(after=[a, b]).enqueue("c")
    drain(local)
    ward.broken = set()
    a.replay()
    drain(local)
    assert both.status().state == "cancelled"
    b.replay()
    drain(local)
    assert both.result() == "cab"


@pytest.mark.slow
def test_cancelling_a_long_chain_needs_no_deep_recursion(local):
    jobs = local.chain(*[local.task(lambda: 1, name="link").prepare()] * 1200)
    jobs[0].cancel()
    with local.worker():
        until(lambda: totals(local) == {"cancelled": 1200}, 120)


def test_an_unknown_upstream_is_refused_and_nothing_is_stored(app):
    visit = Ward(app).visit
    with pytest.raises(tarry.JobNotFound, match="after"):
        app.chain(visit.prepare("a"), visit.using(after="no-such-job").prepare("b"))
    with pytest.raises(tarry.InvalidArgument, match="enqueued jobs"):  # the only way to a cycle
        visit.using(after=[visit.prepare("a")])
    assert app.counts() == {}


def test_an_unfinished_job_keeps_its_upstream_from_being_pruned(local, clock):
    first = local.task(lambda: "kept", name="first", keep=0).enqueue()
    second = Ward(local).visit.using(after=first, delay=10 * 86400).enqueue("is ")
    for _ in range(3):
        drain(local)
        clock.advance(4 * 86400)
    drain(local)
    assert second.result() == "is kept"
    clock.advance(7200)
    drain(local)
    assert [status.id for status in local.jobs()] == [second.id]


def start_batch(app, ward, names):
    callbacks = {name: ward.visit.prepare(name) for name in ("then", "catch", "always")}
    return app.batch(map(ward.visit.prepare, names), **callbacks)


@pytest.mark.integration
def test_a_batch_calls_back_once_when_all_have_succeeded(app):
    ward = Ward(app)
    batch = start_batch(app, ward, map(str, range(50)))
    assert (batch.status().total, batch.status().pending) == (50, 50)
    with app.worker(), app.worker():
        until(lambda: totals(app).get("succeeded") == 52)

    assert sorted(ward.ran[50:]) == ["always", "then"]
    status = app.find_batch(batch.id).status()
    assert (status.succeeded, status.ended) == (50, True)
    assert [job.result() for job in batch.jobs()] == list(map(str, range(50)))


def test_a_batch_catches_the_first_failure_and_can_still_succeed_by_replay(app):
    ward = Ward(app)
    ward.broken = {"a", "b"}
    batch = start_batch(app, ward, "abc")
    drain(app)
    assert sorted(ward.ran) == ["a", "always", "b", "c", "catch"]
    assert (batch.status().failed, batch.status().succeeded) == (2, 1)

    ward.ran, ward.broken = [], set()
    for job in batch.jobs()[:2]:
        job.replay()
        drain(app)
    assert ward.ran == ["a", "b", "then"]


def test_cancelling_a_batch_runs_only_its_always(app):
    ward = Ward(app)
    batch = start_batch(app, ward, "abc")
    assert batch.cancel() == 3
    drain(app)
    assert (ward.ran, batch.status().cancelled) == (["always"], 3)


def test_an_empty_batch_has_succeeded_and_a_callback_knows_its_batch(local):
    report = local.task(lambda: tarry.current().batch.status().total, name="report")
    asyncio.run(local.abatch([], then=report.prepare()))
    assert [status.result for status in drain(local)] == [0]


def test_a_batch_refuses_a_task_whose_jobs_may_be_merged(local):
    with pytest.raises(tarry.InvalidArgument, match="unique or debounced"):
        local.batch([local.task(lambda: 1, name="one", unique=True).prepare()])


@pytest.mark.integration
def test_a_retry_resumes_after_the_last_finished_step(app):
    calls = []

    def render(pages: int) -> tuple[bytes, date]:
        calls.append("render")
        return b"%PDF" * pages, date(2027, 1, 5)

    def email(pdf: bytes) -> None:
        calls.append("email")
        assert calls.count("email") > 2

    @app.task(attempts=2, backoff=0)
    def export() -> date:
        pdf, day = tarry.current().step("render", render, 2)
        tarry.current().step("email", email, pdf=pdf)
        return day

    job = export.enqueue()
    drain(app)
    job.replay()
    drain(app)

    assert (job.result(), calls) == (date(2027, 1, 5), ["render", "email", "email", "email"])
    assert [step.name for step in job.steps()] == ["render", "email"]
    job.replay()  # a job that succeeded starts afresh
    drain(app)
    assert calls[4:] == ["render", "email"]


def test_async_steps_are_stored_too(app):
    calls = []

    async def fetch() -> set[int]:
        calls.append(1)
        return {1}

    @app.task(backoff=0)
    async def job() -> set[int]:
        run = tarry.current()
        value = await run.astep("fetch", fetch)
        assert await run.astep("sync", lambda: run.attempt) == 1
        assert run.attempt == 2
        return value

    job.enqueue()
    assert (drain(app)[-1].result, calls) == ({1}, [1])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda run: [run.step("same", lambda: 1) for _ in "ab"], "ran twice"),
        (lambda run: run.step("odd", lambda: object()), "step 'odd'"),
    ],
)
def test_a_step_that_cannot_work_fails_the_job_at_once(local, body, message):
    local.task(lambda: body(tarry.current()), name="job").enqueue()
    (status,) = drain(local, retry_now=True)
    assert status.state == "failed"
    assert message in status.errors[0].message


def test_the_steps_of_a_failed_job_go_when_it_is_pruned(local, clock):
    local.task(lambda: 1 / tarry.current().step("zero", lambda: 0), name="j", attempts=1).enqueue()
    drain(local)
    assert len(local._core.store.scan("step/", 5)) == 1
    clock.advance(31 * 86400)
    drain(local)
    assert local._core.store.scan("step/", 5) == []


@pytest.mark.parametrize("duplicates", [1, 2])
def test_a_duplicate_link_does_not_let_a_chain_pass_a_failed_one(app, duplicates):
    declined = [True]
    charge = app.task(lambda: 1 / (not declined), name="charge", attempts=1)
    refresh = app.task(lambda n: n, name="refresh", unique=True)
    ship = app.task(lambda: tarry.current().upstream, name="ship")
    twins = [refresh.prepare(n) for n in range(duplicates)]
    app.enqueue_many(twins)

    first, *links, last = app.chain(charge.prepare(), *twins, ship.prepare())
    drain(app)
    assert all(link.duplicate for link in links)
    assert last.status().state == "cancelled"

    declined.clear()
    first.replay()
    drain(app)
    assert last.result(0) == [duplicates - 1]


@pytest.mark.parametrize("callback", ["then", "always", "catch"])
def test_members_are_kept_until_the_callback_has_succeeded(local, clock, callback):
    broken = {"member", "callback"}

    @local.task(attempts=1)
    def part(n: int) -> int:
        assert n != 2 or "member" not in broken
        return n

    @local.task(attempts=1)
    def gather() -> int:
        assert "callback" not in broken
        return sum(job.status().result or 0 for job in tarry.current().batch.jobs())

    local.batch([part.prepare(n) for n in (1, 2, 3)], **{callback: gather.prepare()})
    for fixed, task in (("member", part), ("callback", gather)):
        drain(local)
        clock.advance(3 * 86400)
        drain(local)
        broken.remove(fixed)
        local.job(next(local.jobs(task=task.name, state="failed")).id).replay()
    drain(local)

    assert next(local.jobs(task=gather.name)).result == 6
    clock.advance(3 * 86400)
    drain(local)
    assert list(local.jobs()) == []

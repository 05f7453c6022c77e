"""`@app.bulk`."""

import asyncio
import threading
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from datetime import date

import pytest

import tarry
from tarry._jobs.state.repair import Repairer
from tarry.testing import drain, inline
from tests.jobs.test_transactions import db  # noqa: F401
from tests.support.jobs import reaches, totals
from tests.support.waiting import until
from tests.workflows.support import last_error

pytestmark = pytest.mark.logic
in_memory = pytest.mark.stores("memory")


@dataclass
class Doc:
    index: str
    number: int


@pytest.fixture
def declare(app, log):
    def declare(**options):
        @app.bulk(**{"name": "index", "size": 3, "wait": 60} | options)
        def index(numbers: list[int]) -> None:
            log.append(numbers)

        return index

    return declare


def fill(app, task, items):
    return app.enqueue_many(map(task.prepare, items))


@pytest.mark.integration
def test_full_groups_run_at_once_and_each_item_has_its_own_outcome(app, log):
    @app.bulk(size=3, wait=3600, per="index", attempts=1)
    def index(docs: list[Doc], name: str = tarry.Depends(lambda: "db")) -> list[date | Exception]:
        log.append((name, [f"{doc.index}{doc.number}" for doc in docs]))
        return [date(2027, 1, doc.number) if doc.number else OSError("no day") for doc in docs]

    jobs = fill(app, index, [Doc(name, number) for number in range(7) for name in "ab"][:-1])
    drain(app)
    assert sorted(" ".join(names) for _, names in log) == [
        "a0 a1 a2", "a3 a4 a5", "b0 b1 b2", "b3 b4 b5",
    ]  # fmt: skip
    assert (jobs[2].result(0), last_error(jobs[0])) == (date(2027, 1, 1), "OSError: no day")
    assert jobs[-1].status().reason == "waiting for its group to fill"
    assert index([Doc("x", 2)]) == [date(2027, 1, 2)]
    with pytest.raises(tarry.InvalidArgument, match="'docs'"):
        index.enqueue([Doc("a", 1)])


@in_memory
def test_steady_calls_do_not_put_a_group_off(app, declare, clock, log):
    index = declare(size=100)
    for number in range(5):
        index.enqueue(number)
        clock.advance(25)
        drain(app)
    assert log == [[0, 1, 2]]
    clock.advance(10)
    drain(app)
    assert log[1:] == [[3, 4]]
    assert app._core.store.scan("group/", 1) == []


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_of_the_function_retries_each_item_by_its_own_attempts(app, log, is_async):
    def index(numbers: list[int]) -> list[int]:
        log.append(numbers)
        return [] if len(log) == 1 else numbers

    async def aindex(numbers: list[int]) -> list[int]:
        return await asyncio.sleep(0, index(numbers))

    task = app.bulk(size=3, wait=0, backoff=0)(aindex if is_async else index)
    once, *others = app.enqueue_many(
        [task.using(attempts=1).prepare(0), *map(task.prepare, (1, 2))]
    )
    drain(app)
    assert "one result for each of its 3 items. It returned 0" in last_error(once)
    assert [job.result(0) for job in others] == [1, 2]
    assert log[0] == [0, 1, 2]


def test_an_item_that_cannot_be_read_fails_alone(app, declare, log, sender):
    declare()
    jobs = [sender.send("index", {"numbers": item}) for item in (1, "two", 3)]
    drain(app)
    assert (sorted(log[0]), [job.status().state for job in jobs]) == (
        [1, 3], ["succeeded", "failed", "succeeded"],
    )  # fmt: skip


@in_memory
def test_cancelled_expired_delayed_and_urgent_items(app, declare, clock, log):
    index = declare()
    index.enqueue(0).cancel()
    index.enqueue(1)
    expired = index.using(expires=5).enqueue(2)
    index.using(delay=30).enqueue(3)
    assert drain(app) == []
    clock.advance(30)
    drain(app)
    assert (sorted(log[0]), expired.status().reason) == ([1, 3], "it expired")
    app.enqueue_many([*map(index.prepare, (4, 5, 6)), index.using(priority=1).prepare(7)])
    drain(app)
    assert log[1:] == [[7, 4, 5]]


def test_items_of_other_queues_or_carried_values_run_apart(app, log):
    tenant = ContextVar("tenant", default="")
    app.carry(tenant, str)
    index = app.bulk(size=2, wait=60)(lambda items: log.append((tenant.get(), items)))
    for number, name in enumerate("abab"):
        copy_context().run(lambda: [tenant.set(name), index.enqueue(number)])  # noqa: B023
    index.enqueue(8)
    index.using(queue="other").enqueue(9)
    drain(app)
    assert log == [("a", [0, 2]), ("b", [1, 3])]


@in_memory
def test_a_limit_counts_groups(app, declare, clock, log):
    fill(app, declare(rate=tarry.Rate(2, 10), concurrency=1), range(9))
    drain(app)
    assert log == [[0, 1, 2], [3, 4, 5]]
    clock.advance(11)
    drain(app)
    assert sorted(log[2]) == [6, 7, 8]


@in_memory
@pytest.mark.parametrize("waiting", [0, 20], ids=["a trickle", "a backlog"])
def test_groups_fill_while_a_limit_blocks_them(app, declare, clock, log, waiting):
    index = declare(size=20, wait=1, rate=tarry.Rate(1, 60))
    fill(app, index, range(20 + waiting))
    for second in range(0, 63, 3):
        if 0 < second <= 30 and not waiting:
            index.enqueue(second)
        drain(app)
        clock.advance(3)
    drain(app)
    assert list(map(len, log)) == [20, waiting or 10]
    assert app._core.store.scan("group/", 1) == []


@pytest.mark.repairs
@pytest.mark.parametrize("how", ["cancelled", "lost"])
def test_a_group_goes_on_without_the_item_that_a_limit_has_blocked(app, declare, log, how):
    jobs, store = (
        fill(app, declare(wait=0, rate=tarry.Rate(1, 3600, name="r")), range(6)),
        app._core.store,
    )
    drain(app)
    if how == "cancelled":
        jobs[3].cancel()
    else:
        store.transact(lambda tx: tx.remove(tx.jobs[jobs[3].id]), jobs=[jobs[3].id])
        repairer = Repairer(app._engine)
        until(lambda: repairer.step() and app._engine.repairs)
    app.limits.set("r", 9)
    drain(app)
    assert log == [[0, 1, 2], [4, 5]]


@in_memory
@pytest.mark.parametrize(
    ("error", "delays"), [(OSError, [500, 10]), (tarry.Retry(delay=7), [7, 7])]
)
def test_each_item_has_the_backoff_of_its_own_attempt(app, clock, error, delays):
    @app.bulk(size=2, wait=0, backoff=[10, 500], attempts=3)
    def index(numbers: list[int]) -> None:
        raise error

    old = index.enqueue(0)
    drain(app)
    clock.advance(11)
    new = index.enqueue(1)
    drain(app)
    rows, now = app._core.store.get([old.id, new.id]), app._core.store.now()
    assert [rows[job.id].run_at - now for job in (old, new)] == pytest.approx(delays, abs=2)


def test_children_are_grouped_by_the_owner_that_they_inherit(app, task, log):
    index = app.bulk(size=2, wait=60, per="owner")(lambda names: log.append(names))
    parent = task(lambda name: tarry.current().gather("all", [index.prepare(name)]), priority=1)
    for name in "abab":
        parent.using(owner=name).enqueue(name)
    drain(app)
    assert log == [["a", "a"], ["b", "b"]]


def test_items_can_be_children_members_and_links(app, task, log):
    double = app.bulk(size=2, wait=0)(lambda numbers: [2 * n for n in numbers])
    parent = task(
        lambda: tarry.current().gather("all", map(double.prepare, range(5))), name="parent"
    )
    job, batch = parent.enqueue(), app.batch([double.prepare(4)] * 3)
    _, last = app.chain(double.prepare(1), double.prepare(2))
    drain(app, raise_errors=True)
    assert (job.result(0), batch.results(0), last.result(0)) == ([0, 2, 4, 6, 8], [8] * 3, 4)


def test_inline_does_not_wait_and_a_run_has_no_steps(app):
    index = app.bulk(wait=60, attempts=1)(lambda items: tarry.current().step("a", int))
    with inline(app):
        assert "stands for many jobs" in last_error(index.enqueue(1))


def test_to_cancel_one_running_item_does_not_stop_the_others(app):
    began, go = threading.Event(), threading.Event()

    @app.bulk(size=2, wait=60)
    async def index(numbers: list[int]) -> list[int]:
        assert not began.is_set()
        began.set()
        await asyncio.to_thread(go.wait, 60)
        return numbers

    first, second = fill(app, index, [1, 2])
    with app.worker():
        assert began.wait(60)
        first.cancel()
        until(lambda: not app._core.store.scan("interrupt/", 1))
        go.set()
        assert (reaches(first, "cancelled").attempt, second.result(60)) == (1, 2)


@pytest.mark.stores("sqlite", "postgres", "mysql")
def test_items_from_a_transaction_are_grouped_after_its_commit(app, declare, log, db):  # noqa: F811
    with db.begin() as connection:
        fill(app, declare().using(connection=connection), range(6))
    with app.worker():
        until(lambda: totals(app) == {"succeeded": 6})
    assert list(map(len, log)) == [3, 3]


@pytest.mark.repairs
@pytest.mark.parametrize("lost", ["timer/", "group/"])
def test_an_item_whose_timer_or_count_was_lost_is_repaired(app, declare, log, lost):
    job, store = declare(wait=0.05).enqueue(1), app._core.store
    keys = [record.key for record in store.scan(lost, 9)]
    store.transact(lambda tx: tx.deletes.update(keys))
    app._engine.timers.are_late = lambda: False
    repairer = Repairer(app._engine)
    until(lambda: repairer.step() and app._engine.repairs)
    until(lambda: drain(app) and job.status().ended)
    assert log == [[1]]


def _two(items: list[int], index: str) -> None: ...
def _single(item: int) -> None: ...
def _fine(items: list[Doc]) -> None: ...


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (_two, {}, "can only have dependencies"),
        (_single, {}, "must be a list"),
        (lambda: None, {}, "as its first parameter"),
        (_fine, {"size": 0}, "size must be"),
        (_fine, {"ordered": "index"}, "cannot be ordered"),
        (_fine, {"fair": "index"}, "cannot be fair"),
        (_fine, {"debounce": 5}, "only the last item"),
        (_fine, {"on_crash": "fail"}, "start of each item"),
        (_fine, {"concurrency": tarry.Limit(1, per="index")}, "counts groups"),
    ],
)
def test_a_wrong_declaration_is_named(app, function, options, message):
    with pytest.raises(tarry.TarryError, match=message):
        app.bulk(**options)(function)

"""`fair=`. `drain` has one slot, so the order of the log is the order of the turns."""

from collections import Counter
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from uuid import UUID

import pytest

import tarry
from tarry._jobs.api import sharing
from tarry._jobs.api.overview import overview
from tarry._jobs.features.fair import Fairness
from tarry._jobs.state.maintenance import WorkerInfo
from tarry.testing import drain
from tests.jobs.test_transactions import db  # noqa: F401
from tests.support.waiting import until

pytestmark = pytest.mark.logic
in_memory = pytest.mark.stores("memory")


@pytest.fixture
def work(task, log):
    @task(fair="tenant")
    def work(tenant: str | None) -> None:
        log.append(tenant or "-")

    return work


def fill(app, task, *backlogs):
    return [app.enqueue_many([task.prepare(key)] * count) for key, count in backlogs]


def order(app, log):
    drain(app, raise_errors=True)
    return "".join(log)


@pytest.mark.integration
def test_keys_take_turns_across_tasks_and_within_a_priority(app, task, work, log):
    other = task(lambda customer: log.append(customer.upper()), fair="customer")
    fill(app, work, ("a", 5), ("b", 2))
    fill(app, other, ("a", 1), ("c", 1))
    work.using(priority=1).enqueue("p")
    work.using(priority=-1).enqueue("z")
    assert [(it.key, it.jobs) for it in sharing.backlogs(app._engine, 2)] == [("a", 6), ("b", 2)]
    assert 0 <= overview(app._engine).queues[0].wait < 600
    assert order(app, log) == "pabCabaaaAz"


def test_weights_set_the_shares(app, task, log):
    weights = {"a": 1, "b": 3, "c": 0.5}
    work = task(lambda tenant: log.append(tenant), fair=tarry.Fair("tenant", weight=weights.get))
    fill(app, work, ("a", 100), ("b", 100), ("c", 100))
    assert Counter(order(app, log)[:90]) == {"a": 20, "b": 60, "c": 10}
    with pytest.raises(tarry.InvalidArgument, match="a weight must be a number"):
        work.enqueue("unknown")


@pytest.mark.integration
@pytest.mark.parametrize("keyless_first", [False, True])
def test_jobs_without_a_key_count_as_one_key(app, task, work, log, keyless_first):
    plain = task(lambda _: log.append("-"), name="plain")
    parts = [(work, ("a", 12), ("b", 12)), (plain, (0, 8)), (work, (None, 4))]
    for part in parts[::-1] if keyless_first else parts:
        fill(app, *part)
    plain.using(priority=-1).enqueue(0)
    assert order(app, log) == "a-b" * 12 + "-"


def test_a_key_gains_nothing_by_idling_and_is_not_punished_for_an_old_backlog(app, task, log):
    @task(fair="tenant")
    def work(tenant: str) -> None:
        log.append(tenant)
        if len(log) == 30:
            fill(app, work, ("b", 3))

    fill(app, work, ("b", 1), ("a", 40))
    assert order(app, log)[30:38] == "abababaa"
    log.clear()
    fill(app, work, ("c", 3), ("a", 3))
    assert order(app, log) == "cacaca"


def test_a_cancelled_backlog_is_forgotten(app, work, log):
    _, cancelled = fill(app, work, ("a", 5), ("b", 30))
    for job in cancelled:
        job.cancel()
    fill(app, work, ("b", 2))
    assert order(app, log) == "ababaaa"


@in_memory
def test_delayed_and_retried_jobs_take_turns_when_they_become_ready(app, task, clock, log):
    @task(fair="tenant", attempts=2, backoff=60)
    def work(tenant: str) -> None:
        assert tenant != "r" or tarry.current().attempt == 2
        log.append(tenant)

    fill(app, work, ("r", 3))
    fill(app, work.using(delay=60), ("d", 3))
    drain(app)
    fill(app, work, ("a", 6))
    clock.advance(61)
    assert [sorted(order(app, log)[n : n + 3]) for n in (0, 3, 6)] == [list("adr")] * 3


@pytest.mark.integration
@pytest.mark.parametrize("limit", [1, tarry.Limit(1, per="tenant")], ids=["shared", "per key"])
def test_keys_take_turns_under_a_limit(app, task, work, log, limit):
    limited = task(lambda tenant: log.append(tenant), fair="tenant", concurrency=limit)
    fill(app, limited, ("a", 12), ("b", 3))
    fill(app, work, ("c", 12))
    ran = order(app, log)
    assert ran.rindex("b") < 16, ran  # it is behind neither backlog
    assert ran[:12].count("c") in range(3, 9), ran


def test_ordered_keys_take_fair_turns(app, task, work, log):
    events = task(lambda tenant, n: log.append(str(n)), fair="tenant", ordered="tenant")
    fill(app, work, ("a", 9))
    app.enqueue_many([events.prepare("b", n) for n in range(3)])
    ran = order(app, log)
    assert (ran.replace("a", ""), ran.index("2") < 8, "01" in ran) == ("012", True, False)


def test_jobs_that_were_sent_by_name_get_turns_once_a_worker_has_seen_them(app, work, log, sender):
    fill(app, work, ("a", 9))
    for _ in range(2):
        sender.send("work", {"tenant": "b"})
    assert order(app, log).rindex("b") < 8


@pytest.mark.stores("sqlite", "postgres", "mysql")
def test_open_transactions_do_not_wait_for_each_other_and_get_turns(app, work, log, db, kind):  # noqa: F811
    fill(app, work, ("a", 4))
    with db.connect() as connection:
        fill(app, work.using(connection=connection), ("b", 2))
        if kind != "sqlite":  # it has one write lock
            work.enqueue("b").cancel()
        connection.commit()
    assert order(app, log) == "ababaa"


@pytest.mark.stores("sqlite", "postgres", "mysql")
def test_a_transaction_that_finds_the_queue_empty_leaves_it_fair(app, task, work, log, db):  # noqa: F811
    with db.begin() as connection:
        fill(app, work.using(connection=connection), ("a", 4))
    fill(app, work, ("b", 4))
    task(lambda: log.append("-"), name="plain").enqueue()
    app._engine.timers.run_due()
    assert [(it.key, it.jobs) for it in sorted(sharing.backlogs(app._engine, 9), key=repr)] == [
        ("a", 4), ("b", 4),
    ]  # fmt: skip
    assert order(app, log) == "a-bababab"


def catch_up(app):
    """What a worker does in the background."""
    (feature,) = [one for one in app._engine.features if isinstance(one, Fairness)]
    (work,) = feature.maintenance_tasks(WorkerInfo("worker", (), 30, False))
    while not work.step():
        pass


@pytest.mark.integration
def test_a_backlog_that_was_sent_by_name_does_not_hide_another_key(app, task, log, sender):
    @task(fair="tenant")
    def work(tenant: str) -> None:
        log.append(tenant)
        if len(log) == 1:
            catch_up(app)

    sender.enqueue_many([sender._call("work", {"tenant": key}, {}) for key in "a" * 20 + "bb"])
    assert order(app, log).rindex("b") < 6


@pytest.mark.integration
@pytest.mark.parametrize("limit", [None, 1])
def test_jobs_do_not_wait_for_the_turns_of_cancelled_ones(app, task, log, limit, monkeypatch):
    monkeypatch.setattr("tarry._jobs.features.fair._GAPS_WORTH_CLOSING", 10)
    work = task(lambda tenant: log.append(tenant), fair="tenant", concurrency=limit)
    _, cancelled, _ = fill(app, work, ("a", 12), ("b", 10), ("b", 2))
    for job in cancelled:
        job.cancel()
    until(
        lambda: (
            app._engine.timers.run_due() == 0
            and not app._core.store.scan("timer/", 9)[limit or 0 :]
        )
    )
    catch_up(app)
    assert order(app, log).rindex("b") < 5


@pytest.mark.integration
@pytest.mark.parametrize("keyless_first", [False, True])
def test_jobs_without_a_key_take_turns_for_a_shared_limit(app, task, log, keyless_first):
    limit = tarry.Limit(1, name="partner")
    plain = task(lambda _: log.append("-"), name="plain", concurrency=limit)
    work = task(lambda tenant: log.append(tenant), fair="tenant", concurrency=limit)
    parts = [(work, ("a", 10), ("b", 10)), (plain, (0, 10))]
    for part in parts[::-1] if keyless_first else parts:
        fill(app, *part)
    assert sorted(order(app, log)[1:16]) == sorted("ab-" * 5)


@dataclass
class Order:
    tenant: UUID


TENANT = ContextVar("tenant")
KEY = UUID(int=7)


def test_a_key_can_be_an_attribute_a_carried_variable_or_the_owner(app, task):
    app.carry(TENANT, UUID)

    @task(fair="order.tenant")
    def by_attribute(order: Order) -> None: ...

    by_item = task(lambda order: None, name="by_item", fair="order.tenant")
    by_variable = task(lambda: None, name="by_variable", fair="tenant")
    by_owner = task(lambda: None, name="by_owner", fair="owner")
    by_attribute.enqueue(Order(KEY))
    app.send("by_attribute", {"order": {"tenant": str(KEY)}})
    by_item.enqueue({"tenant": KEY})
    copy_context().run(lambda: [TENANT.set(KEY), by_variable.enqueue()])
    by_owner.using(owner=str(KEY)).enqueue()
    by_variable.enqueue()
    assert [(it.key, it.jobs) for it in sharing.backlogs(app._engine, 9)] == [(str(KEY), 5)]
    with pytest.raises(tarry.InvalidArgument, match="'order' has no attribute 'tenant'"):
        by_item.enqueue({})
    with pytest.raises(tarry.InvalidArgument, match="no parameter 'tenat', which fair= names"):
        task(lambda: None, fair="tenat")


def test_children_take_turns_as_the_owner_that_they_inherit(app, task, log):
    child = task(lambda name: log.append(name), name="child", fair="owner")
    parent = task(lambda name: tarry.current().gather("all", [child.prepare(name)] * 3), priority=1)
    for name in "ab":
        parent.using(owner=name).enqueue(name)
    assert order(app, log) == "ababab"


def test_operators_do_not_see_a_hidden_key(app, task):
    task(lambda patient: None, fair="patient", hide_args=True).enqueue("patient 7")
    assert sharing.backlogs(app._engine, 1)[0].key.startswith("#")


def test_cache_keys_and_tags_can_name_a_carried_variable(app, log):
    ward = ContextVar("ward")
    app.carry(ward, str)

    @app.cached(ttl=600, key="doctors:{ward}", tags=["ward:{ward}"])
    def doctors() -> str:
        log.append(ward.get())
        return ward.get()

    def ask(name):
        return copy_context().run(lambda: ward.set(name) and doctors())

    assert list(map(ask, "abab")) == list("abab")
    app.cache.invalidate_tag("ward:a")
    list(map(ask, "ab"))
    app.cache.invalidate("doctors:b")
    list(map(ask, "ab"))
    assert log == list("abab")
    with pytest.raises(tarry.InvalidArgument, match="a variable is not set"):
        doctors()


@pytest.mark.parametrize(
    "options",
    [
        {"fair": "n", "via": "broker"},
        {"ordered": "n", "via": "broker"},
        {"ordered": "n", "debounce": 5},
        {"fair": 7},
    ],
    ids=str,
)
def test_a_combination_without_a_meaning_is_refused(task, options):
    with pytest.raises(
        tarry.InvalidArgument, match=r"needs via|cannot be ordered|must be non-empty"
    ):
        task(lambda n: None, **options)

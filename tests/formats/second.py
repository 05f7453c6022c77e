"""What format version 2 adds to the sample, and what must be found of it later."""

import logging
from types import SimpleNamespace

import tarry
from tests.support.jobs import reaches
from tests.support.waiting import until

CENTURY = 100 * 365 * 86400


def declare(app, writing):
    author, ran = "the writer" if writing else "the reader", []

    def task(**options):
        return lambda f: app.task(f, name=f.__name__, keep=CENTURY, attempts=1, **options)

    @task()
    def note(text: str) -> str:
        logging.getLogger("sample").warning("noted %s", text)
        ran.append(text)
        return text

    @task()
    def order() -> list[str]:
        run = tarry.current()
        charge = run.step(tarry.Step("charge", undo=note), str, author)
        child = run.call("child", note.prepare(author))
        return [charge, child, run.receive("approval", type=str), run.receive("early", type=str)]

    @task(ordered=tarry.Order("customer", on_failure="hold"))
    def event(customer: int, name: str) -> None:
        assert not writing, "holds its key"
        ran.append(name)

    @task(fair="tenant", concurrency=tarry.Limit(5, name="partner"), queue="paused")
    def export(tenant: str) -> None:
        ran.append(tenant)

    @app.bulk(name="index", size=3, wait=CENTURY, keep=CENTURY)
    def index(numbers: list[int]) -> list[int]:
        return [sum(numbers)] * len(numbers)

    @task()
    def untyped(value):
        return value

    return SimpleNamespace(**locals())


def write(app, tasks):
    """A worker serves the default queue. It returns the jobs by name."""
    jobs = {
        "noted": tasks.note.using(key="note:1", tags=["customer:9"]).enqueue("first"),
        "untyped": tasks.untyped.enqueue({1: (b"bytes", {2.5})}),
        "order": tasks.order.enqueue(),
        "order to cancel": tasks.order.enqueue(),
        "holding": tasks.event.enqueue(7, "created"),
        "held back": tasks.event.enqueue(7, "paid"),
        "item": tasks.index.enqueue(1),
        "other item": tasks.index.enqueue(2),
    }
    app.limits.set("partner", 1)
    exports = app.enqueue_many(map(tasks.export.prepare, ["north"] * 3 + ["south"]))
    jobs["order"].signal("early", "sent early")
    for name in ("order", "order to cancel"):
        until(lambda name=name: "approval" in (jobs[name].status().reason or ""))
    for name, state in {"noted": "succeeded", "untyped": "succeeded", "holding": "failed"}.items():
        reaches(jobs[name], state)
    return jobs | {"last export": exports[2]}


def check(app, tasks, jobs):
    """A worker serves every queue."""
    assert app.job(key="note:1").id == jobs["noted"].id
    assert [status.id for status in app.jobs(tag="customer:9")] == [jobs["noted"].id]
    assert [line.message for line in jobs["noted"].logs()] == ["noted first"]
    assert jobs["untyped"].result(0) == {1: (b"bytes", {2.5})}
    assert [it.count for it in app.limits.all() if it.name == "partner"] == [1]
    jobs["last export"].result(60)
    assert tasks.ran.index("south") < 3

    tasks.ran.clear()
    jobs["holding"].replay()
    jobs["held back"].result(60)
    assert [name for name in tasks.ran if name in ("created", "paid")] == ["created", "paid"]

    jobs["order"].signal("approval", "yes")
    assert jobs["order"].result(60) == ["the writer", "the writer", "yes", "sent early"]
    jobs["order to cancel"].cancel()
    until(lambda: "the writer" in tasks.ran)

    tasks.index.enqueue(3)
    assert (jobs["item"].result(60), jobs["other item"].result(60)) == (6, 6)

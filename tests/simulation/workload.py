"""The simulated application: one task and one way to enqueue it for each feature.

To add a feature, declare its task in `declare`, enqueue it in `ENQUEUES`, and check its promise
in checks.py.
"""

import contextlib
from types import SimpleNamespace
from typing import Any

import greenlet

import tarry

LIMIT = 2
RATE, PERIOD = 3, 1.0
GROUP_SIZE = 4
IDLE_QUEUE = "idle"  # paused until everything else has ended


def declare(app, kernel, checks):
    def task(**options):
        return lambda f: app.task(f, name=f.__name__, backoff=0.1, **options)

    def work(seconds=0.1):
        with checks.running(tarry.current(), greenlet.getcurrent().process):
            kernel.sleep(kernel.random.random() * seconds)

    @task()
    def plain(seconds: float = 0.02) -> None:
        work(seconds)

    @task(attempts=3)
    def flaky(failures: int) -> None:
        work()
        if tarry.current().attempt <= failures:
            raise OSError("as planned")

    @task(attempts=1, on_failure=lambda status: checks.callback("on_failure", status.id))
    def doomed() -> None:
        work()
        raise OSError("as planned")

    @task(concurrency=tarry.Limit(LIMIT, per="key"))
    def limited(key: int) -> None:
        with checks.running(tarry.current(), greenlet.getcurrent().process, limit_key=key):
            kernel.sleep(kernel.random.random() * kernel.random.choice([0.001, 0.2]))

    @task()
    def reports() -> None:
        for done in (1, 2):
            work(kernel.random.choice([0, 0.3]))
            run = tarry.current()
            run.progress(done, 2)
            padding = " " * kernel.random.choice([0, 3000])  # too much for the job's metadata
            run._on_log(run, (0.0, "INFO", f"{run._token} {done}{padding}"))

    @task(rate=tarry.Rate(RATE, PERIOD), timeout=30)
    def rated() -> None:
        checks.rated_start(tarry.current())
        work(0.5)

    @task(timeout=0.3, attempts=1)
    def hangs() -> None:
        work(600)

    @task(timeout=0.3, attempts=1)
    def timed(then: str = "return") -> None:
        """Short enough to wait behind each other in a child, until one hangs or crashes."""
        checks.timed_start(tarry.current())
        work(600 if then == "hang" else 0.002)
        if then == "crash":
            greenlet.getcurrent().process.crash()

    @task()
    def crashes() -> None:
        work()
        greenlet.getcurrent().process.crash()

    @task(unique=True)
    def unique(key: int) -> None:
        checks.is_only_unique_job(tarry.current(), key)
        work(0.5)

    @task(unique=tarry.Unique(until="started"))
    def refresh() -> None:
        work(0.5)

    @task(on_crash="fail", on_cancel=lambda status: checks.callback("on_cancel", status.id))
    def charge(order: int) -> None:
        checks.charged(order)
        work(1)

    @task(debounce=tarry.Debounce(0.3, max_wait=0.5))
    def debounced(n: int) -> None:
        work()

    app.on_failure(lambda status: checks.callback("any failure", status.id))

    @task()
    def last_link() -> None:
        checks.earlier_links_succeeded(tarry.current())

    @task(keep=0)
    def member(fails: bool) -> None:
        work(3)
        if fails:
            raise tarry.Abort("as planned")

    @task()
    def callback(name: str) -> None:
        checks.batch_callback(name, tarry.current())

    @task()
    def stepped() -> None:
        run = tarry.current()
        for name in "abc":
            run.step(name, checks.step, run, name)
            if run.attempt == 1 and name == "b":
                raise OSError("as planned")

    @task()
    def refund(step: str) -> None:
        checks.undo(tarry.current(), step)
        work()

    @task()
    def parcel(parent: str, place: int, fails: bool) -> int:
        checks.callback("child", (parent, place))
        work(0.5)
        if fails:
            raise tarry.Abort("as planned")
        return place

    @task(concurrency=1, attempts=1)
    def order(ending: str) -> list[int]:
        run, numbers = tarry.current(), []
        for name in "ab":
            run.step(tarry.Step(name, undo=refund), checks.undoable_step, run, name)
        while True:
            try:
                numbers.append(run.receive("number", type=int, timeout=0.5))
            except tarry.SignalTimeout:
                break
        calls = [parcel.prepare(run.id, n, ending == "child fails" and n == 1) for n in range(3)]
        checks.require("children give their results", run.gather("ship", calls) == [0, 1, 2], run)
        run.step(tarry.Step("flaky", attempts=9, backoff=0.2), checks.fail_once, run)
        run.sleep("nap", 0.3)
        if ending == "fails":
            raise tarry.Abort("as planned")
        return numbers

    partner = tarry.Limit(LIMIT, name="partner")

    def call_partner() -> None:
        with checks.running(tarry.current(), greenlet.getcurrent().process, limit_key="partner"):
            kernel.sleep(kernel.random.random() * 0.1)

    @task(concurrency=partner)
    def pay() -> None:
        call_partner()

    @task(concurrency=partner, fair="tenant")
    def pay_fairly(tenant: int) -> None:
        call_partner()

    @task(fair="tenant")
    def export(tenant: float, place: int) -> None:
        checks.took_its_turn(tarry.current(), place)
        work(0.05)

    def apply_event(customer, earlier, ending):
        run = tarry.current()
        checks.is_next_of_its_key(run, earlier)
        work()
        if ending == "retry" and run.attempt == 1:
            raise OSError("as planned")
        if ending == "sleep":
            run.sleep("nap", 0.3)
        if ending == "fail":
            raise tarry.Abort("as planned")

    in_order = tarry.Order("customer", name="events")

    @task(ordered=in_order)
    def event(customer: int, earlier: list[str], ending: str) -> None:
        apply_event(customer, earlier, ending)

    @task(ordered=in_order, fair="customer", concurrency=partner)
    def paid_event(customer: int, earlier: list[str], ending: str) -> None:
        apply_event(customer, earlier, ending)

    @app.bulk(name="index", size=GROUP_SIZE, wait=0.3, per="shard", backoff=0.1)
    def index(items: list[dict[str, Any]]) -> list[int | Exception]:
        checks.group(tarry.current(), items)
        work()
        if any(item["then"] == "crash" for item in items):
            greenlet.getcurrent().process.crash()
        return [it["number"] if it["then"] == "return" else tarry.Abort("no") for it in items]

    @app.cron("*/2 * * * * *", name="tick")
    def tick() -> None:
        checks.tick(tarry.current())

    tasks = {name: task for name, task in locals().items() if isinstance(task, tarry.Task)}
    return SimpleNamespace(**tasks, events_of=checks.events_of)


def chain(app, tasks, choose):
    first = tasks.flaky.prepare(choose([0, 1, 3]))
    middle = choose([tasks.plain.prepare(), tasks.limited.prepare(0), tasks.unique.prepare(0)])
    tasks.unique.enqueue(0)  # so that a unique link is a duplicate
    return app.chain(first, middle, tasks.last_link.prepare())


def batch(app, tasks, choose):
    members = [tasks.member.prepare(choose([False] * 5 + [True])) for _ in range(3)]
    app.batch(members, **{n: tasks.callback.prepare(n) for n in ("then", "catch", "always")})
    return []


def timed(app, tasks, choose):
    endings = ["return"] * 8 + [choose(["return", "hang", "crash"])] + ["return"] * 5
    return app.enqueue_many(map(tasks.timed.prepare, endings))


def workflow(app, tasks, choose):
    """The signals race with the job's suspensions, its timeout and its end."""
    job, clock = (
        tasks.order.enqueue(choose(["succeeds"] * 2 + ["fails", "child fails"])),
        app._engine.clock,
    )
    for number in (1, 1, 2, 3):
        clock.sleep(choose([0, 0.02, 0.2, 0.5]))
        with contextlib.suppress(tarry.InvalidState):
            job.signal("number", number, id=str(number))
    return [job]


def tenants(app, tasks, choose):
    """The last job has a key of its own, so it is as early as the first."""
    busy = choose(range(10**6))
    calls = [tasks.export.prepare(busy, place) for place in range(10)]
    return app.enqueue_many([*calls, tasks.export.prepare(busy + 0.5, 0)])


def events(app, tasks, choose):
    customer = choose([0, 1])
    earlier, endings = [*tasks.events_of[customer]], ["return", "retry", "sleep", "fail"]
    options = [{}, {}, {"delay": 0.5}, {"priority": 5}]
    kinds = [choose([tasks.event, tasks.paid_event]).using(**choose(options)) for _ in range(5)]
    jobs = app.enqueue_many([kind.prepare(customer, earlier, choose(endings)) for kind in kinds])
    tasks.events_of[customer] += [job.id for job in jobs]
    return jobs


def partner(app, tasks, choose):
    choose([app.limits.reset, lambda name: app.limits.set(name, 1)])("partner")
    calls = [tasks.pay.prepare(), tasks.pay_fairly.prepare(0), tasks.pay_fairly.prepare(1)]
    return app.enqueue_many([choose(calls) for _ in range(7)])


def items(app, tasks, choose):
    endings = ["return"] * 8 + [choose(["return", "fail", "crash"])]
    some = [{"shard": choose("ab"), "number": n, "then": then} for n, then in enumerate(endings)]
    return [
        *app.enqueue_many(map(tasks.index.prepare, some)),
        app.send("index", {"items": some[0]}),
    ]


def many(app, call, count):
    return app.enqueue_many([call] * count)


# Each enqueues something, and returns the jobs that must then be in the store.
ENQUEUES = [
    chain,
    batch,
    timed,
    workflow,
    workflow,
    tenants,
    events,
    events,
    partner,
    items,
    lambda app, tasks, choose: many(app, tasks.plain.prepare(), 8),
    lambda app, tasks, choose: [tasks.plain.using(delay=choose([0, 2])).enqueue(4.0)],
    lambda app, tasks, choose: [tasks.plain.using(expires=0.05).enqueue()],
    lambda app, tasks, choose: [tasks.flaky.enqueue(choose([1, 2, 3]))],
    lambda app, tasks, choose: [tasks.doomed.enqueue()],
    lambda app, tasks, choose: many(app, tasks.limited.prepare(choose([0, 1])), 5),
    lambda app, tasks, choose: [app.send("limited", {"key": 1}) for _ in range(3)],
    lambda app, tasks, choose: [
        *many(app, tasks.limited.using(queue=IDLE_QUEUE).prepare(1), 12),
        *many(app, tasks.limited.prepare(1), 5),
    ],
    lambda app, tasks, choose: many(app, tasks.rated.prepare(), 5),
    lambda app, tasks, choose: [choose([tasks.hangs, tasks.crashes]).enqueue()],
    lambda app, tasks, choose: [tasks.unique.enqueue(choose([0, 1]))],
    lambda app, tasks, choose: [tasks.debounced.enqueue(n) for n in range(3)],
    lambda app, tasks, choose: [tasks.refresh.enqueue() for _ in range(2)],
    lambda app, tasks, choose: [
        tasks.charge.using(key=f"{n}").enqueue(n) for n in (choose(range(4)),) * 2
    ],
    lambda app, tasks, choose: [tasks.flaky.using(timeout=5, attempts=2).enqueue(choose([1, 2]))],
    lambda app, tasks, choose: [tasks.stepped.enqueue()],
    lambda app, tasks, choose: many(app, tasks.reports.using(tags=["report"]).prepare(), 3),
]

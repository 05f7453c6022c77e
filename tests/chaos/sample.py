"""A small journal in which all went well, for tests to corrupt.

Worker 1 keeps its lease throughout. Worker 2 goes silent after second 10.
"""

from collections import defaultdict

from tests.chaos.history import History


class Sample:
    def __init__(self):
        self.events = defaultdict(list)

    def history(self):
        return History(self.events)

    def note(self, event, time=0, pid=0, **fields):
        self.events[event].append({"time": time, "pid": pid, **fields})

    def find(self, event, **fields):
        (entry,) = [e for e in self.events[event] if fields.items() <= e.items()]
        return entry

    def drop(self, event, **fields):
        self.events[event].remove(self.find(event, **fields))

    def request(self, name, kind, jobs, time=0, **plan):
        self.note("request", time, request=name, kind=kind, size=len(jobs), **plan)
        self.note("ack", time + 0.1, request=name, jobs=jobs, duplicate=False)

    def store(self, job, task, request=None, state="succeeded", result=None, errors=()):
        progress = result if task == "rated" else None
        fields = {"state": state, "result": result, "errors": list(errors), "progress": progress}
        self.note("stored", job=job, task=task, request=request, **fields)
        if task == "rated":
            self.note("tagged", job=job, log=[result])

    def run(self, name, job, task, start, end, worker=1, error=None, **facts):
        self.note("claim", start - 0.01, worker, asked=start - 0.02, token=name, jobs=[job])
        self.note(
            "start", start, worker * 10, run=name, job=job, task=task, token=name, facts=facts
        )
        self.note("end", end, run=name, error=error)

    def job(self, job, task, start, end, request=None, **facts):
        """One that succeeded in a run of its own name."""
        self.run(job, job, task, start, end, **facts)
        self.store(job, task, request, result=job)

    def step(self, run, time, step, value=None):
        if value is None:
            self.note("write", time, run=run, kind="step", step=step)
        self.note("stepped", time + 0.01, run=run, step=step, value=value or run)


def sample():
    journal = Sample()
    for worker, last in ((1, 60), (2, 10)):
        for second in range(last + 1):
            journal.note("heartbeat", second + 0.01, worker, asked=second)
    for part in (
        _jobs,
        _stale_writes,
        _limits,
        _flows,
        _sharing,
        _workflows,
        _cron,
        _locks,
        _cache,
        _isolation,
    ):
        part(journal)
    return journal


def _jobs(j):
    j.request("pair", "bulk", ["plain1", "plain2"])
    j.job("plain1", "plain", 1, 2, "pair")
    j.job("plain2", "plain", 1, 2, "pair")
    j.request("later", "delayed", ["delayed"], delay=2)
    j.job("delayed", "plain", 2.5, 3, "later")
    j.request("booked", "booking", ["effect"], booked=True)
    j.note("bookings", request="booked")
    j.job("effect", "effect", 1, 2, "booked")
    j.note("write", 1.5, run="effect", kind="completion")
    j.note("effects", job="effect", run="effect")
    j.note("exit_expected", 50, process=3)
    j.note("exit", process=3, log="")


def _stale_writes(j):
    for job, error in (("result", None), ("failure", "Abort"), ("completion", "LeaseLost")):
        j.run(f"old {job}", job, "late_writer", 9, 16, worker=2, error=error)
        j.job(job, "late_writer", 14, 18)
    j.note("write", 15, run="old result", kind="progress")
    j.note("write", 15, run="old result", kind="step", step="late")
    j.note("write", 15, run="old completion", kind="completion")


def _limits(j):
    # Three overlap, but the first has lost its lease by then.
    j.run("lapsed", "limited0", "limited", 9, 30, worker=2, tenant="north")
    j.job("limited0", "limited", 20, 22, tenant="north")
    j.job("limited1", "limited", 21, 23, tenant="north")
    for number, start in enumerate((1, 1.1, 1.2, 1.6)):
        j.job(f"rated{number}", "rated", start, 2, tenant="north")
    j.job("charge1", "charge", 1, 2, order="a")
    j.request("second", "unique", ["unique_job2"], time=2.5)
    j.job("unique_job1", "unique_job", 1, 2, key="a")
    j.job("unique_job2", "unique_job", 3, 4, "second", key="a")
    j.note("free_slots", tenant="north", free=2)
    j.note("key", key="a", free=True)


def _sharing(j):
    j.request("events", "events", ["event1", "event2"])
    j.job("event1", "event", 1, 2, "events")
    j.job("event2", "event", 3, 4, "events")
    for number in range(6):
        j.job(f"item{number}", "item", 1, 2, group="first" if number else "second")


def _flows(j):
    j.request("chain", "chain", ["head", "tail"])
    j.job("head", "plain", 1, 2, "chain")
    j.job("tail", "dependant", 3, 4, "chain")
    j.note("upstream", run="tail", results=["head"])
    j.request("batch", "batch", ["member", "then", "always"])
    for job, task, start in (("member", "plain", 1), ("then", "then", 3), ("always", "always", 3)):
        j.job(job, task, start, start + 1, "batch")
    j.run("first try", "steps", "stepper", 1, 2, error="PlannedError")
    j.step("first try", 1.5, "render")
    j.job("steps", "stepper", 3, 4)
    j.step("steps", 3.5, "render", "first try")


def _workflows(j):
    j.run("order", "order", "order", 1, 5, error="Abort")
    j.store("order", "order", state="failed", errors=[("Abort", "order")])
    j.note("charge", order="order", key="k")
    for number in (1, 2):
        j.note("signalled", order="order", number=number)
    for child in "xyz":
        j.job(child, "parcel", 2, 3, order="order")
    j.note("timeline", order="order", charge="k", signals=[1], kept=1, children=list("xyz"))
    j.note("refund", job="refund", key="k")


def _cron(j):
    j.note("tick_range", first=1001, last=1003, clock=1000)
    for second in (1, 2, 3):
        j.job(f"tick{second}", "tick", second + 0.1, second + 0.2, tick=1000.0 + second)


def _locks(j):
    for token, time in ((5, 1), (6, 5)):
        j.note("lock", time, lock="shared", token=token, asked=time - 0.1)
    j.note("held", lock="shared", token=5, asked=2, held=True)
    j.note("held", lock="shared", token=5, asked=6, held=False)


def _cache(j):
    j.note("invalidated", 10, pid=7, key="rooms", version=2)
    j.note("read", pid=8, key="rooms", asked=10.5, version=1, by="relaxed")
    for by, asked in (("relaxed", 11.1), ("strict", 10.1), ("slow_load", 12)):
        j.note("read", pid=8, key="rooms", asked=asked, version=2, by=by)


def _isolation(j):
    j.note("flow", held="unique_job1", kind="plain", stored=True)
    j.note("connections_exhausted", producer=7, errors=[])

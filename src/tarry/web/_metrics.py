"""Prometheus metrics: the cluster's, read from the store, and one worker's, from its memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tarry._app import App
from tarry._cron.status import ScheduleStatus
from tarry._guards.overview import breakers
from tarry._jobs.api.overview import overview, worker_statuses
from tarry._jobs.features import unknown_tasks
from tarry._worker.supervisor.supervisor import Supervisor

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Samples = Mapping[Any, float]  # by the values of the labels


class _FixedCollector(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def _metric(name: str, meaning: str, labels: Sequence[str], samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"tarry_{name}", meaning, labels=labels)
    for values, number in samples.items():
        family.add_metric(values, number)
    return family


def of_cluster(app: App) -> bytes:
    return generate_latest(_FixedCollector(_cluster(app)))


def of_worker(supervisor: Supervisor) -> bytes:
    return generate_latest(_FixedCollector(_worker(supervisor)))


def _cluster(app: App) -> Iterator[Metric]:
    store, summary = app._core.store, overview(app._engine)
    jobs = {(q.name, state.value): n for q in summary.queues for state, n in q.counts.items()}
    yield _metric("jobs", "Stored jobs.", ["queue", "state"], jobs)
    waits = {(q.name,): q.wait or 0 for q in summary.queues}
    yield _metric("queue_wait_seconds", "How long the next job has been ready.", ["queue"], waits)
    schedules = app.schedules.all()
    demand = {(queue,): n for queue, n in app._demand(summary, schedules).items()}
    meaning = "Jobs that run, or could start if there were workers. For autoscalers."
    yield _metric("demand_jobs", meaning, ["queue"], demand)
    paused = {(q.name,): q.paused for q in summary.queues}
    yield _metric("queue_paused", "1 while the queue is paused.", ["queue"], paused)
    if app._engine.broker:
        yield _metric("broker_up", "1 if the broker answered.", [], {(): not summary.broker_error})
        backlog = {(q.name,): q.broker for q in summary.queues if q.broker is not None}
        yield _metric("broker_backlog", "Messages that wait at the broker.", ["queue"], backlog)
    waiting = {(task,): n for task, n in unknown_tasks.waiting(store).items()}
    meaning = "Jobs that wait for a worker that knows their task."
    yield _metric("unknown_task_jobs", meaning, ["task"], waiting)
    states = Counter(worker.state for worker in worker_statuses(store, summary.now))
    workers = {(state,): states[state] for state in ("live", "stopping", "lost")}
    yield _metric("workers", "Registered workers.", ["state"], workers)
    opened = {(one.name,): one.state != "closed" for one in breakers(app._core)}
    yield _metric("breaker_open", "1 while the breaker is open or half-open.", ["breaker"], opened)
    yield from _schedules(schedules, summary.now)


def _schedules(schedules: list[ScheduleStatus], now: float) -> Iterator[Metric]:
    labels = ["schedule"]
    late = {(s.name,): max(now - s.next_run.timestamp(), 0) for s in schedules if s.next_run}
    yield _metric("schedule_late_seconds", "How long its next tick has been due.", labels, late)
    paused = {(s.name,): s.paused for s in schedules}
    yield _metric("schedule_paused", "1 while the schedule is paused.", labels, paused)
    failed = {(s.name,): s.last_run.outcome == "failed" for s in schedules if s.last_run}
    yield _metric(
        "schedule_failed", "1 if its latest job failed for the last time.", labels, failed
    )


def _worker(supervisor: Supervisor) -> Iterator[Metric]:
    (held, slots), (runs, seconds) = supervisor.load, supervisor.meter.totals()
    yield _metric("worker_healthy", "1 while /healthz passes.", [], {(): not supervisor.faults()})
    yield _metric("worker_jobs", "Jobs that the worker holds.", [], {(): held})
    yield _metric("worker_slots", "Jobs that it can run at once.", [], {(): slots})
    meaning = "Faults in the stored state that this worker has repaired."
    yield _metric("repairs_total", meaning, [], {(): supervisor.repairs})
    outcomes = {(queue, task, kind.name.lower()): n for (queue, task, kind), n in runs.items()}
    yield _metric("runs_total", "Runs that have ended.", ["queue", "task", "outcome"], outcomes)
    meaning = "Time from claim to outcome, summed over runs."
    yield _metric("run_seconds_total", meaning, ["queue", "task"], seconds)

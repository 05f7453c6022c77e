"""Two processes that each run 32 workflows at a time, and a poll every 20 ms."""

import functools
import os
import signal

from dbos import DBOS, DBOSClient

from benchmarks.peers.counting import count_of
from benchmarks.stopwatch import URL, mark

WORKERS = [["python", "-m", "benchmarks.peers.dbos"]] * 2
SUCCEEDED = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"


@DBOS.step(name="increment")
def increment(value: int) -> int:
    return value + 1


@DBOS.workflow(name="five_steps")
def five_steps(number: int) -> None:
    mark(number)
    for step in range(5):
        increment(step)


@DBOS.step(name="begin")
def begin(number: int) -> int:
    mark(number)
    return number


@DBOS.workflow(name="child")
def child(value: int) -> int:
    return value + 1


@DBOS.workflow(name="order")
def order(number: int) -> int:
    value = begin(number) + DBOS.recv("go")
    # Started in this process, which is faster than through a queue.
    children = [DBOS.start_workflow(child, value + n) for n in range(3)]
    return increment(sum(one.get_result() for one in children))


@DBOS.workflow(name="listener")
def listener(number: int) -> None:
    DBOS.recv("go")
    mark(number)


@functools.cache
def _client():
    return DBOSClient(system_database_url=URL)


def _enqueue(name, number):
    return _client().enqueue({"queue_name": "default", "workflow_name": name}, number).workflow_id


def _launch():
    settings = {"application_version": "1", "executor_id": str(os.getpid()), "log_level": "ERROR"}
    DBOS(config={"name": "benchmark", "system_database_url": URL, **settings})
    DBOS.launch()


def fill(jobs, name="five_steps"):
    _launch()
    DBOS.register_queue("default", worker_concurrency=32, polling_interval_sec=0.02)
    DBOS.destroy()
    return [_enqueue(name, number) for number in range(jobs)]


def fill_orders(count):
    for workflow in fill(count, "order"):
        _client().send(workflow, 1, "go")


def have_succeeded(count):
    return count_of(SUCCEEDED) == 4 * count


def listen(number):
    workflow = _enqueue("listener", number)
    return lambda: _client().send(workflow, 1, "go")


if __name__ == "__main__":
    _launch()
    signal.pause()

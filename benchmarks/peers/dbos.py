"""Two processes that each run 32 workflows at a time, and a poll every 20 ms."""

import os
import signal

from dbos import DBOS, DBOSClient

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


def _launch():
    settings = {"application_version": "1", "executor_id": str(os.getpid()), "log_level": "ERROR"}
    DBOS(config={"name": "benchmark", "system_database_url": URL, **settings})
    DBOS.launch()


def fill(jobs):
    _launch()
    DBOS.register_queue("default", worker_concurrency=32, polling_interval_sec=0.02)
    DBOS.destroy()
    client = DBOSClient(system_database_url=URL)
    for number in range(jobs):
        client.enqueue({"queue_name": "default", "workflow_name": "five_steps"}, number)
    client.destroy()


if __name__ == "__main__":
    _launch()
    signal.pause()

"""Default settings. Every job is acknowledged after it has run, and its record is kept."""

import tarry
from benchmarks.stopwatch import URL, mark

app = tarry.App(URL)
WORKERS = [["tarry", "worker", f"{__name__}:app"]]


@app.task
def job(number: int) -> None:
    mark(number)


enqueue = job.enqueue


def enqueue_many(numbers):
    app.enqueue_many([job.prepare(number) for number in numbers])


def settled():
    states = {state for queue in app.counts().values() for state in queue}
    if states & {"failed", "cancelled"}:
        raise AssertionError("a job did not succeed")
    return states == {"succeeded"}

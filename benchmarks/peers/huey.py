"""synchronous=FULL, like tarry. A job is deleted before it runs, and no record is kept."""

from huey import SqliteHuey

from benchmarks.stopwatch import URL, mark

queue = SqliteHuey(filename=URL.removeprefix("sqlite:///"), fsync=True, timeout=30)
WORKERS = [["huey_consumer", f"{__name__}.queue", "--quiet", "-k", "process", "-w", "1"]]


@queue.task()
def enqueue(number):
    mark(number)

"""An application that leaves something of every kind in its store.

`python -m tests.formats.sample VERSION` writes the fixtures of a new format version.
"""

import pprint
import socket
import sys
import threading
import traceback
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import tarry
from tarry._jobs.model import failure
from tests.formats import dumps, second
from tests.support.backends import backend
from tests.support.jobs import reaches

KINDS = ["sqlite", "postgres", "mysql", "redis", "partitions"]
CENTURY = 100 * 365 * 86400
KEY = "c2FtcGxlIGtleSBmb3IgdGhlIGZvcm1hdCB0ZXN0cyE="
tenant: ContextVar[str] = ContextVar("tenant")


@dataclass
class Visit:
    ward: str
    fee: Decimal
    at: datetime


VISIT = Visit(
    "หอผู้ป่วย 1", Decimal("12.50"), datetime(2027, 1, 2, 9, tzinfo=ZoneInfo("Asia/Bangkok"))
)


def application(url, writing, keys=()):
    """While `writing`, some tasks fail or hang, to leave their jobs unfinished."""
    app = tarry.App(url, namespace=dumps.NAMESPACE, encryption_keys=keys)
    app.carry(tenant, str)
    release = threading.Event()

    def task(**options):
        return lambda f: app.task(f, name=f.__name__, keep=CENTURY, attempts=1, **options)

    @task()
    def echo(visit: Visit) -> Visit:
        assert tenant.get() == "north"
        return visit

    def author() -> str:
        return "the writer" if writing else "the reader"

    @task()
    def stepped() -> str:
        value = tarry.current().step("first", author)
        assert not writing, "fails after its step"
        return value

    @task()
    def hang() -> None:
        assert not writing or release.wait(120)

    @task()
    def read(file: tarry.File) -> bytes:
        with file.open() as stream:
            return stream.read()

    @task()
    def follow() -> list[Visit]:
        return tarry.current().upstream

    @task(unique=True, concurrency=1)
    def single(number: int) -> int:
        return number

    @app.cached(ttl=CENTURY, key="ward:{ward}", tags=["wards"], shared=True, early=0)
    def cached(ward: str) -> str:
        return author()

    later = second.declare(app, writing)
    return SimpleNamespace(**locals())


def write(kind, server):
    sample = application(server.url, writing=True)
    app, echo = sample.app, sample.echo
    schema = "" if kind in dumps.REDIS_KINDS else app._core.store.migration_sql()
    tenant.set("north")
    with app.worker(queues="default", lease=2, grace=0):
        jobs = {
            "succeeded": echo.using(owner="user-7").enqueue(VISIT),
            "failed": sample.stepped.enqueue(),
            "running": sample.hang.enqueue(),
            "scheduled": echo.using(delay=CENTURY).enqueue(VISIT),
            "ready": echo.using(queue="paused").enqueue(VISIT),
            "cancelled": echo.using(queue="paused").enqueue(VISIT),
        }
        jobs["waiting"] = sample.follow.using(after=jobs["ready"]).enqueue()
        jobs["cancelled"].cancel()
        for state, job in jobs.items():
            reaches(job, state)
        app.queue("paused").pause()
        upload = app.files.save(b"bank,file\n", name="bank.csv")
        jobs["file"] = sample.read.using(queue="paused").enqueue(upload)
        jobs["unique"] = sample.single.using(queue="paused").enqueue(1)
        jobs["held"] = sample.single.using(queue="paused").enqueue(2)
        sealed = application(server.url, writing=True, keys=[KEY])
        jobs["encrypted"] = sealed.echo.using(queue="paused").enqueue(VISIT)
        members = [echo.using(queue="paused").prepare(VISIT)]
        batch = app.batch(members, then=sample.follow.prepare())
        app.schedules.add("yearly", echo.prepare(VISIT), cron="30 3 1 1 *", tz="Asia/Bangkok")
        app.schedules.pause("yearly")
        sample.cached("north")
        with app.lock("payroll") as lease:
            token = lease.token
        jobs |= second.write(app, sample.later)
        data = dumps.dump(kind, server, schema)
    sample.release.set()
    app.close()
    sealed.app.close()
    ids = {name: job.id for name, job in jobs.items()}
    return data | {"jobs": ids, "batch": batch.id, "lock": token}


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"v{int(sys.argv[1])}")
    folder.mkdir()
    # Nothing of the writer's machine may get into the fixtures.
    socket.gethostname = lambda: "sample-host"
    failure.traceback = SimpleNamespace(format_exception=traceback.format_exception_only)
    for kind in KINDS:
        with backend(kind) as server:
            text = pprint.pformat(write(kind, server), 1, 200, compact=True, sort_dicts=False)
        (folder / f"{kind}.txt").write_text(text + "\n", "utf-8")

"""An application that both releases run. It may use only the public API of the first release.

As a program it is a producer: it evaluates each line of its input, and prints the value as JSON.
"""

import contextlib
import dataclasses
import io
import json
import os
import runpy
import sys
import time
from pathlib import Path

import tarry
import tarry.testing

RELEASE = "old" if Path(tarry.__file__).is_relative_to(os.environ["OLD_SOURCE"]) else "new"
FOLDER = Path(os.environ["TEST_FOLDER"])

app = tarry.App()
encrypted = tarry.App(encryption_keys=["dGhlIGtleSBvZiB0aGUgdXBncmFkZSB0ZXN0cy4uLi4="])
breaker = app.breaker("partner", failures=1, reset=3600)
leases, sorts = [], []


def task(**options):
    return lambda function: app.task(function, name=function.__name__, **options)


def release() -> str:
    return RELEASE


@task()
def echo(value: int) -> list[int | str]:
    return [value, RELEASE]


@task(attempts=2, backoff=0)
def fail_once() -> str:
    if tarry.current().attempt == 1:
        raise ValueError("the first attempt")
    return RELEASE


@task(unique=True)
def unique(value: int) -> str:
    return RELEASE


@task(debounce=3600)
def debounced(value: int) -> None: ...


@task(concurrency=1)
def limited() -> str:
    while not (FOLDER / "go").exists():
        time.sleep(0.02)
    return RELEASE


@task(rate=tarry.Rate(1, 3600))
def rated() -> str:
    return RELEASE


@task(breaker=breaker)
def guarded() -> str:
    return RELEASE


@task()
def follow() -> list[object]:
    return [*tarry.current().upstream, RELEASE]


@task()
def batch_ended() -> list[int | str]:
    return [tarry.current().batch.status().succeeded, RELEASE]


@task()
def read(file: tarry.File) -> list[str]:
    with file.open("r") as stream:
        return [stream.read(), RELEASE]


@task(attempts=3, backoff=0)
def survive() -> list[str]:
    """Take a step and fail. Then hang until another release runs the job."""
    run = tarry.current()
    first = run.step("first", release)
    if run.attempt == 1:
        raise ValueError("the first attempt")
    run.progress(1, message=RELEASE)
    while first == RELEASE:
        time.sleep(1)
    return [first, RELEASE]


@task(queue="both")
def tick() -> list[str]:
    return [tarry.current().tick.isoformat(), RELEASE]


app.schedule("tick", tick.prepare(), every=1)


@encrypted.task(name="secret", queue="encrypted")
def secret(text: str) -> list[str]:
    return [text, RELEASE]


@app.cached(ttl=3600, key="author", tags=["authors"], early=0)
def author() -> str:
    return RELEASE


@app.cached(ttl=3600, name="ordered", early=0)
def ordered(sort: dict[str, int]) -> list[str]:
    sorts.append(sort)
    return [*sort, RELEASE]


@dataclasses.dataclass
class Author:
    release: str


app.reference(Author, dump=lambda author: 1, load=lambda id: Author("loaded"))


@app.cached(ttl=3600, name="row", strict=True)
def row() -> Author:
    return Author(RELEASE)


def run_encrypted(job_id):
    with encrypted.worker(queues="encrypted", cron=False):
        return encrypted.job(job_id).result(60)


def open_breaker():
    with contextlib.suppress(ConnectionError), breaker:
        raise ConnectionError


def take_lock():
    leases.append(app.lock("payroll", wait=0).acquire())
    return leases[-1].token


def cli(*arguments):
    """The exit status and the output of the `tarry` command."""
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("tarry", run_name="__main__")
        except SystemExit as stop:
            return [stop.code or 0, output.getvalue()]


def dashboard(*paths):
    """The HTTP status of each page."""
    from starlette.testclient import TestClient

    import tarry.web

    with TestClient(tarry.web.asgi(app, auth=lambda request: "read")) as client:
        return [client.get(path).status_code for path in paths]


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = {"value": eval(line)}
        except tarry.TarryError as error:
            answer = {"value": type(error).__name__}
        print(json.dumps(answer), flush=True)

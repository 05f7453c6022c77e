"""A client for the dashboard, and an app that has something on every page."""

import contextlib
import html
import logging
import re
from types import SimpleNamespace

from starlette.testclient import TestClient

import tarry
import tarry.web
from tarry.testing import drain

WRITE, READ = "a-token-that-writes", "a-token-that-reads"
AUTH = {WRITE: ("write", "night-shift"), READ: "read"}
PAGES = [
    "/",
    "/queues",
    "/jobs",
    "/tasks",
    "/limits",
    "/failures",
    "/schedules",
    "/workers",
    "/guards",
    "/cache",
    "/alerts",
]
MARKUP = """<img src=x class=injected>"'&amp; /?#%{0}{{7*7}}"""


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def client_of(app, token=WRITE, auth=AUTH):
    headers = bearer(token) if token else {}
    return TestClient(tarry.web.asgi(app, auth=auth), headers=headers, follow_redirects=False)


def text(response, status=200):
    """What the page says."""
    assert response.status_code == status, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def link(response, label):
    return html.unescape(re.search(rf'href="([^"]*)">{label}<', response.text)[1])


def failing_task(app, name="fails"):
    @app.task(name=name, attempts=1)
    def fails(message: str) -> None:
        raise ValueError(message)

    return fails


@contextlib.contextmanager
def with_sample_data(app, word):
    """`word` is in every place where users' text can be."""

    @app.task(name=word, queue=word, attempts=1, rate=tarry.Rate(99, 600, name=f"{word} rate"))
    def task(fail: bool, **more: str) -> str:
        tarry.current().step(word, str)
        tarry.current().progress(1, 2, word)
        logging.getLogger("sample").warning("%s", word)
        if fail:
            raise ValueError(word)
        return word

    @app.cached(ttl=600, name=word)
    def cached() -> int:
        return 1

    app.schedule(word, task.prepare(True), cron="0 0 1 1 *")
    app.schedules.trigger(word)
    succeeded = task.using(owner=word, tags=[word]).enqueue(False, **{word: word})
    failed = task.using(owner=word, tags=[word], after=succeeded).enqueue(True)
    task.using(after=failed).enqueue(False)
    app.send(f"{word} unknown")
    with contextlib.suppress(OSError), app.breaker(word, failures=1, reset=600):
        raise OSError(word)
    cached()
    drain(app)
    app.close()  # which stores the cache's figures
    scheduled = task.using(delay=600).enqueue(False)
    app.queue(word).pause()
    with app.lock(word):
        yield SimpleNamespace(succeeded=succeeded, failed=failed, scheduled=scheduled)


def add_blocked_key(app, word):
    """Also a limit and a backlog. It returns the job that blocks the key."""
    order, limit = tarry.Order("key", on_failure="hold"), tarry.Limit(9, name=word)

    @app.task(name="shared", queue="shared", ordered=order, fair="key", concurrency=limit)
    def task(key: str) -> None:
        raise tarry.Abort(word)

    blocker, _ = app.enqueue_many([task.prepare(word)] * 2)
    drain(app)
    task.enqueue(f"{word} too")
    return blocker

"""One task for each kind of enqueue, and a program that races others to enqueue them."""

import contextlib

import tarry
from tests.support.cluster import note, wait_at

KINDS = {
    "unique": {"unique": True},
    "until_started": {"unique": tarry.Unique(until="started")},
    "rate": {"rate": tarry.Rate(4, 600)},
    "limit": {"concurrency": 2},
    "keyed": {"concurrency": tarry.Limit(1, per="tenant")},
    "unique_limit": {"unique": True, "concurrency": 2},
    "on_cancel": {"on_cancel": print},
}


def declare(app):
    def define(name):
        def job(number: int, tenant: int = 0) -> None: ...

        return app.task(job, name=name, **KINDS[name])

    return {name: define(name) for name in KINDS}


if __name__ == "__main__":
    with contextlib.closing(tarry.App()) as producer:
        tasks, ids = declare(producer), []
        note("ready")
        wait_at("start")
        for number in range(30):
            ids += [tasks[name].enqueue(number).id for name in ("unique", "unique_limit")]
            tasks["limit"].enqueue(number)
        note("done", ids=ids)

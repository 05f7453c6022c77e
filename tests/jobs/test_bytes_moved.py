"""A running job's payload is moved once, and its steps cost the same however many there are."""

import contextlib
import os
from statistics import median

import psutil
import pytest

import tarry
from tests.support.jobs import reaches

ARGUMENT = 900 * 1024
PADDING = os.urandom(ARGUMENT // 2).hex()  # random, so that compression cannot hide its size


def declare(app, **options):
    @app.task(name="work", backoff=0, **options)
    def work(steps: int, padding: str = "", ward: int = 0) -> None:
        run = tarry.current()
        for step in range(steps):
            run.step(f"step {step:04}", int, step)
            if step % 50 == 0:
                run.progress(step, steps)

    return work


@pytest.fixture
def remote(url, namespace, proxy):
    with contextlib.closing(tarry.App(proxy.route(url), namespace=namespace)) as app:
        yield app


@pytest.mark.stores("server")
def test_steps_progress_and_limits_move_the_payload_once(app, remote, proxy):
    options = {"concurrency": tarry.Limit(1, per="ward"), "unique": True}
    declare(remote, **options)
    job = declare(app, **options).enqueue(100, PADDING)
    with remote.worker():
        reaches(job, "succeeded")
    assert ARGUMENT < proxy.bytes < 2 * ARGUMENT


@pytest.mark.stores("server")
def test_a_checkpoint_does_not_send_the_names_of_earlier_steps(app, remote, proxy):
    store, sizes = remote._core.store, []
    checkpoint = store.checkpoint

    def measured(checkpoints):
        before = proxy.bytes
        changed = checkpoint(checkpoints)
        sizes.append(proxy.bytes - before)
        return changed

    store.checkpoint = measured
    declare(remote)
    job = declare(app).enqueue(300)
    with remote.worker():
        reaches(job, "succeeded")
    # Medians, because other requests use the same proxy, and it may count a reply late. The numbers
    # in a checkpoint differ by a few digits. The earlier names would add 3,000 bytes.
    assert len(sizes) >= 300
    assert median(sizes[-50:]) == pytest.approx(median(sizes[10:60]), abs=40)


@pytest.mark.stores("sqlite")
@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="it needs I/O counters")
def test_sqlite_does_not_write_the_payload_for_each_step(app):
    work, written = declare(app), []
    for padding in (PADDING, ""):
        job = work.enqueue(100, padding)
        before = psutil.Process().io_counters().write_chars
        with app.worker():
            reaches(job, "succeeded")
        written.append(psutil.Process().io_counters().write_chars - before)
    assert written[0] - written[1] < 10 * ARGUMENT  # to write it for each step would be 100 times

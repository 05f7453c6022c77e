"""Workflows with the caller's transactions, encryption and files."""

import asyncio
import base64

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

import tarry
from tarry._core.paging import records
from tarry.testing import drain
from tests.jobs.test_transactions import db  # noqa: F401
from tests.support.jobs import reaches

on_sql = pytest.mark.stores("sqlite", "postgres", "mysql")


@on_sql
def test_a_signal_counts_only_if_its_transaction_commits(app, task, db):  # noqa: F811
    job = task(lambda: [tarry.current().receive("go") for _ in range(2)]).enqueue()
    with db.connect() as connection:
        job.signal("go", "early", connection=connection)
        connection.commit()
        with app.worker():
            reaches(job, "waiting")
            job.signal("go", "lost", id="a", connection=connection)
            connection.rollback()
            assert job.signal("go", "kept", id="a", connection=connection)
            connection.commit()
            assert job.result(60) == ["early", "kept"]


@on_sql
@pytest.mark.parametrize("marked", [False, True])
def test_complete_step_makes_an_effect_happen_once(app, task, db, marked):  # noqa: F811
    def book() -> int:
        run = tarry.current()
        with db.connect() as connection:
            db.book(connection)
            run.complete_step(connection=connection, result=run.attempt)
            if run.attempt > 1:
                connection.commit()
        if run.attempt == 2:
            raise OSError("just after the commit")
        return 0

    @task(attempts=3, backoff=0)
    def order() -> int:
        run = tarry.current()
        if marked:
            run.sleep("nap", 0)
        return run.step("book", book) + run.step("after", int, 10)

    job = order.enqueue()
    with app.worker():
        assert (job.result(60), db.bookings()) == (12, 1)
    assert "returned without a commit" in job.status().errors[0].message


@pytest.mark.stores("postgres")
def test_the_async_forms_take_an_async_connection(app, task, url):
    async def in_transaction(action):
        engine = create_async_engine(url.replace("postgresql:", "postgresql+asyncpg:"))
        async with engine.begin() as connection:
            await connection.execute(text("SELECT 1"))
            await action(connection)
        await engine.dispose()

    @task
    async def order() -> int:
        run = tarry.current()
        value = await run.areceive("go")

        async def book() -> int:
            await in_transaction(lambda c: run.acomplete_step(connection=c, result=value))
            return 0

        return await run.astep("book", book)

    job = order.enqueue()
    asyncio.run(in_transaction(lambda c: job.asignal("go", 7, connection=c)))
    drain(app, raise_errors=True)
    assert job.result(0) == 7
    assert [step.value for step in asyncio.run(job.asteps())] == [7, 7]


@pytest.mark.logic
def test_steps_signals_children_and_undos_are_encrypted(log):
    app = tarry.App("memory://", encryption_keys=[base64.urlsafe_b64encode(b"k" * 32).decode()])
    echo = app.task(lambda text: log.append(text) or text, name="echo")

    @app.task(attempts=1)
    def order() -> None:
        run = tarry.current()
        secret = run.step(tarry.Step("step", undo=echo), str, run.receive("go"))
        run.call(tarry.Step("call", undo=echo), echo.prepare(secret))
        raise tarry.Abort

    job = order.enqueue()
    job.signal("go", "diagnosis")
    job.signal("never taken", "diagnosis")
    drain(app)
    assert log == ["diagnosis"] * 3
    assert [step.value for step in job.steps()] == ["diagnosis"] * 3
    stored = b"".join(record.value for record in records(app._core.store, ""))
    encodings = [base64.b64encode(pad + b"diagnosis")[4:-4] for pad in (b"", b"..", b'"')]
    assert not [form for form in (b"diagnosis", *encodings) if form in stored]


@pytest.mark.logic
def test_files_in_signals_and_restarts_last_as_long_as_their_job(app, task, log):
    @task
    def read(file: tarry.File | None = None) -> None:
        run = tarry.current()
        if file:
            run.step("read", lambda: log.append(b"".join(file.chunks())))
        run.restart(run.receive("file", type=tarry.File))

    job = read.enqueue()
    files = []
    for content in (b"one", b"two"):
        files.append(app.files.save(content, "data.bin"))
        job.signal("file", files[-1])
        drain(app, raise_errors=True)
    assert log == [b"one", b"two"]
    held = [record.value for record in records(app._core.store, "file/") if b"jobs" in record.value]
    assert len(held) == 1

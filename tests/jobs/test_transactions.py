"""`connection=` as users meet it. tests/stores/sql covers each type of connection."""

import asyncio

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

import tarry
from tarry.testing import drain
from tests.support.jobs import reaches, totals
from tests.support.waiting import until

pytestmark = pytest.mark.stores("sqlite", "postgres", "mysql")


@pytest.fixture
def db(app, url, namespace):
    driver = url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
    engine = create_engine(driver)
    with engine.begin() as connection:
        connection.execute(text(f"CREATE TABLE {namespace} (n INTEGER)"))
    engine.book = lambda connection: connection.execute(text(f"INSERT INTO {namespace} VALUES (1)"))

    def bookings():
        with engine.connect() as connection:
            return connection.scalar(text(f"SELECT COUNT(*) FROM {namespace}"))

    engine.bookings = bookings
    yield engine
    engine.dispose()


def test_a_job_is_invisible_until_commit_and_never_runs_after_rollback(app, db):
    notify = app.task(lambda: db.bookings(), name="notify")
    assert app.counts() == {}
    with db.connect() as connection:
        db.book(connection)
        lost = notify.using(connection=connection).enqueue()
        connection.rollback()
        db.book(connection)
        kept = notify.using(connection=connection).enqueue()
        assert app.counts() == {}
        connection.commit()

    with app.worker():
        assert kept.result(60) == 1
    with pytest.raises(tarry.JobNotFound):
        lost.status()


def test_flows_and_limits_commit_or_roll_back_with_the_caller(app, db):
    one = app.task(lambda: 1, name="one", concurrency=1)
    unique = app.task(lambda: 1, name="unique", unique=True)
    for commit in (False, True):
        with db.connect() as connection:
            db.book(connection)
            app.chain(one.prepare(), one.prepare(), connection=connection)
            app.batch([one.prepare()] * 2, then=one.prepare(), connection=connection)
            first, twin = app.enqueue_many([unique.prepare()] * 2, connection=connection)
            assert (first.duplicate, twin.duplicate) == (False, True)
            if commit:
                connection.commit()
        assert bool(app.counts()) == commit
    drain(app)
    assert totals(app) == {"succeeded": 6}


def test_a_duplicate_does_not_abort_the_callers_transaction(app, db):
    unique = app.task(lambda: 1, name="unique", unique=True)
    job = unique.enqueue()
    with db.begin() as connection:
        assert unique.using(connection=connection).enqueue() == job
        db.book(connection)
    assert db.bookings() == 1


def test_complete_makes_effects_happen_once_whatever_follows_the_commit(app, db):
    late = []

    @app.task(backoff=0)
    def charge() -> int:
        run = tarry.current()
        with db.connect() as connection:
            db.book(connection)
            run.complete(connection=connection, result=run.attempt)
            if run.attempt == 1:
                return 0  # without a commit
            if run.attempt == 2:
                raise OSError("before the commit")
            connection.commit()
        with pytest.raises(tarry.InvalidState) as caught:
            run.progress(1)
        late.append(caught.value)
        raise OSError("after the commit")

    job = charge.enqueue()
    drain(app)

    assert (job.result(), db.bookings(), len(late)) == (3, 1, 1)
    assert [error.type for error in job.status().errors] == ["RolledBack", "OSError"]


def test_limits_and_dependants_are_released_by_the_commit_not_the_return(app, db):
    @app.task(concurrency=1)
    def charge(first: bool) -> None:
        if first:
            with db.begin() as connection:
                tarry.current().complete(connection=connection)
            until(lambda: second.status().ended and follower.status().ended, 60)
            db.returned = True

    first, second = charge.enqueue(True), charge.enqueue(False)
    follower = charge.using(after=first).enqueue(False)
    with app.worker():
        until(lambda: getattr(db, "returned", False), 90)
    assert totals(app) == {"succeeded": 3}


def test_a_cancelled_run_cannot_complete(app, db):
    @app.task
    def charge() -> None:
        job.cancel()
        with db.begin() as connection:
            db.book(connection)
            tarry.current().complete(connection=connection)

    job = charge.enqueue()
    drain(app)
    assert (job.status().state, db.bookings()) == ("cancelled", 0)


@pytest.mark.stores("sqlite", "postgres")
def test_async_connections_enqueue_and_complete(app, url):
    driver = url.replace("sqlite:", "sqlite+aiosqlite:").replace(
        "postgresql:", "postgresql+asyncpg:"
    )

    async def within_transaction(work):
        engine = create_async_engine(driver)
        async with engine.begin() as connection:
            result = await work(connection)
        await engine.dispose()
        return result

    @app.task
    async def charge() -> str:
        await within_transaction(lambda c: tarry.current().acomplete(connection=c, result="done"))
        return "ignored"

    job = asyncio.run(within_transaction(lambda c: charge.using(connection=c).aenqueue()))
    with app.worker():
        assert reaches(job, "succeeded").result == "done"


@pytest.mark.stores("memory", "redis", "postgres")
def test_a_connection_to_another_database_is_refused(app, tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/other.db")
    with engine.begin() as connection, pytest.raises(tarry.ConfigError, match=r"tarry\.contrib"):
        app.send("task", connection=connection)
    engine.dispose()
    assert app.counts() == {}

"""Additions to the schema, tried with a made-up one."""

import sqlite3
from contextlib import closing

import pytest

from tarry._errors import ConfigError
from tarry._stores import open_store
from tarry._stores.contract import JobRow, State
from tarry._stores.sql import schema
from tarry._stores.sql.dialect import JOB_COLUMNS
from tests.stores.contract.helpers import change, claim, finish, in_threads, new, put

pytestmark = pytest.mark.stores("sqlite", "postgres", "mysql")

ADDITION = [
    "ALTER TABLE {jobs} ADD COLUMN colour INTEGER",
    "ALTER TABLE {records} ADD COLUMN colour INTEGER",
]


@pytest.fixture
def sql(kind, backend, url):
    def run(text):
        if kind != "sqlite":
            return backend.sql(text)
        with closing(sqlite3.connect(url.partition(":///")[2], isolation_level=None)) as connection:
            return connection.execute(text).fetchall()

    return run


@pytest.fixture
def opened(url, namespace):
    return lambda **options: closing(open_store(url, namespace=namespace, **options))


@pytest.fixture
def later_release(monkeypatch):
    """Call it to make the stores know ADDITION, until `monkeypatch.undo()`."""
    known = schema.migrations
    return lambda: monkeypatch.setattr(schema, "migrations", lambda name: [*known(name), ADDITION])


def test_an_addition_is_applied_once_and_leaves_the_base_version_at_one(
    store, opened, later_release, sql, namespace
):
    _, ours = store.migrate()
    later_release()

    def migrate(_):
        with opened() as later:
            return later.migrate()

    assert sorted(in_threads(3, migrate)) == [(ours, ours + 1), *[(ours + 1, ours + 1)] * 2]
    # The query of the first release
    assert sql(f"SELECT MAX(version) FROM tarry_{namespace}_schema") == [(1,)]


def test_without_migrate_a_missing_addition_is_refused_and_its_sql_is_shown(
    store, opened, later_release, sql
):
    store.migrate()
    later_release()
    with opened(migrate=False) as later:
        with pytest.raises(ConfigError, match="tarry migrate"):
            later.count()
        for text in later.migration_sql().split(";\n")[:-1]:
            sql(text)
        assert later.count() == {}
        assert later.migration_sql() == ""


def test_an_unknown_addition_is_accepted_and_its_columns_are_kept(
    opened, later_release, monkeypatch, sql, namespace
):
    later_release()
    with opened() as later:
        _, theirs = later.migrate()
        later.insert([new(1)])
        put(later, {"key": b"1"})
    monkeypatch.undo()
    tables = [f"tarry_{namespace}_{name}" for name in ("jobs", "records")]
    for table in tables:
        sql(f"UPDATE {table} SET colour = 7")
    with opened(migrate=False) as store:
        change(store, 1, metadata=b"changed", payload=b"changed")
        assert finish(store, *claim(store)) == []
        put(store, {"key": b"2"})
        assert [sql(f"SELECT colour FROM {table}") for table in tables] == [[(7,)], [(7,)]]
        store.insert([new(2)])
        assert store.count() == {"q": {State.SUCCEEDED: 1, State.READY: 1}}
        assert store.migrate() == (theirs, theirs)


def test_a_higher_base_version_is_refused_only_on_first_use(store, opened, sql, namespace):
    store.insert([new(1)])
    sql(f"INSERT INTO tarry_{namespace}_schema (version) VALUES (2)")
    assert claim(store) == [1]
    with opened() as late, pytest.raises(ConfigError, match="Upgrade tarry"):
        late.count()


def test_the_columns_are_the_first_fields_of_a_job_row():
    renamed = {"notes": "metadata", "watched": "needs_hooks", "gate": "wait_queue"}
    fields = JobRow.__struct_fields__[: len(JOB_COLUMNS)]
    assert fields == tuple(renamed.get(column, column) for column in JOB_COLUMNS)

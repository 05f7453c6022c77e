"""Making a program one atomic step of the caller's transaction, or of its own if there is none."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from tarry._stores.sql.borrowed import settings
from tarry._stores.sql.borrowed.drivers import Borrowed
from tarry._stores.sql.schema import CREATE_VERSIONS
from tarry._stores.sql.statements import Program, Statement

T = TypeVar("T")

# The values that identify a database. None of these queries can fail, because that would abort a
# transaction. They are whole numbers and plain text, so no setting changes how they are shown.
_IDENTITY = {
    "postgres": (
        "(SELECT oid::int8 FROM pg_catalog.pg_database WHERE datname = current_database())",
        "(date_part('epoch', pg_postmaster_start_time()) * 1e6)::int8",
    ),
    "mysql": ("HEX(DATABASE())", "@@hostname", "@@port", "HEX(@@datadir)"),
}
_SAVE, _RELEASE = "SAVEPOINT tarry_step", "RELEASE SAVEPOINT tarry_step"
_UNDO = "ROLLBACK TO SAVEPOINT tarry_step"


def identify(dialect: str, *more: str) -> Program[tuple[Any, ...]]:
    """What identifies the connection's database, followed by the values of `more`."""
    if dialect == "sqlite":
        return tuple((yield Statement("PRAGMA database_list"))[0])
    # LIMIT overrides MySQL's sql_select_limit.
    return tuple((yield Statement(f"SELECT {', '.join((*_IDENTITY[dialect], *more))} LIMIT 1"))[0])


def locate(borrowed: Borrowed) -> Program[tuple[Any, ...]]:
    """`identify` for a caller's connection. The same request finds the settings to change."""
    reads = [settings.expression(borrowed.dialect, setting) for setting in borrowed.needs]
    row = yield from identify(borrowed.dialect, *reads)
    end = len(row) - len(reads)
    found = zip(borrowed.needs, row[end:], strict=True)
    borrowed.overridden = {setting: value for setting, value in found if setting.harms(value)}
    return row[:end]


def join(borrowed: Borrowed, program: Program[T]) -> Program[T]:
    """Run `program` so that it commits whole or not at all. `locate` must have run first."""
    if borrowed.overridden:
        ours = {setting: setting.needed for setting in borrowed.overridden}
        change = [settings.assign(borrowed.dialect, ours)]
        restore = [settings.assign(borrowed.dialect, borrowed.overridden)]
        program = _between(change, program, restore, restore)
    if borrowed.dialect == "sqlite":
        if borrowed.connection.in_transaction:
            locking = _after_taking_write_lock(program)
            return (yield from _between([_SAVE], locking, [_RELEASE], [_UNDO, _RELEASE]))
        end = ["COMMIT"] if borrowed.autocommits() else []
        return (yield from _between(["BEGIN IMMEDIATE"], program, end, ["ROLLBACK"]))
    if borrowed.dialect == "mysql":
        if borrowed.autocommits() and not (yield from _mysql_has_begun()):
            # Written in full, so that neither sql_mode nor completion_type changes their meaning.
            commit, rollback = (f"{end} AND NO CHAIN NO RELEASE" for end in ("COMMIT", "ROLLBACK"))
            return (yield from _between(["START TRANSACTION"], program, [commit], [rollback]))
        return (yield from _between([_SAVE], program, [], [_UNDO]))
    if borrowed.autocommits():
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
        return (yield from _between([begin], program, ["COMMIT"], ["ROLLBACK"]))
    return (yield from program)  # PostgreSQL commits nothing of a transaction with an error in it


def _between(
    begin: Sequence[str], program: Program[T], end: Sequence[str], undo: Sequence[str]
) -> Program[T]:
    try:
        yield from _each(begin)
        result = yield from program
        yield from _each(end)
    except GeneratorExit:
        raise
    except BaseException:
        with suppress(Exception):  # the first error is the one to raise
            yield from _each(undo)
        raise
    return result


def _each(texts: Sequence[str]) -> Program[None]:
    for text in texts:
        yield Statement(text)


def _mysql_has_begun() -> Program[bool]:
    """Find out by setting a savepoint, which lasts only inside a transaction.

    Neither mysqlclient nor MySQL has a direct way to ask whether a transaction is open.
    """
    yield Statement(_SAVE)
    try:
        yield Statement(_RELEASE)
    except Exception as error:
        if error.args[:1] != (1305,):
            raise
        return False
    return True


def _after_taking_write_lock(program: Program[T]) -> Program[T]:
    """SQLite waits for the write lock only in a transaction that has not read yet."""
    try:
        yield Statement("DELETE FROM {schema} WHERE 0")
    except Exception as error:
        if "no such table" not in str(error):
            raise
        yield Statement(CREATE_VERSIONS)
    return (yield from program)

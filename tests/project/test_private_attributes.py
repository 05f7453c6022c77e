"""The adapters around private parts of other packages work with the installed versions."""

import asyncio
import sqlite3
import subprocess
import sys
import threading

import aiosqlite
import pytest

from tarry._stores.sql.borrowed.aiosqlite_thread import run_on_thread

pytestmark = pytest.mark.logic


def test_a_function_runs_in_the_open_transaction_of_an_aiosqlite_connection():
    def look(connection):
        assert isinstance(connection, sqlite3.Connection)
        return connection.execute("SELECT n FROM t").fetchall(), threading.current_thread()

    async def main():
        async with aiosqlite.connect(":memory:") as connection:
            await connection.execute("CREATE TABLE t (n)")
            await connection.execute("INSERT INTO t VALUES (7)")
            with pytest.raises(sqlite3.OperationalError, match="no such table"):
                await run_on_thread(connection, lambda inner: inner.execute("SELECT n FROM u"))
            return await run_on_thread(connection, look)

    rows, thread = asyncio.run(main())
    assert rows == [(7,)]
    assert thread is not threading.current_thread()


@pytest.mark.slow
def test_exit_handlers_run_before_a_hard_exit():
    program = (
        "import atexit, os\n"
        "from tarry._core.exit_handlers import run_exit_handlers\n"
        "atexit.register(print, 'second', flush=True)\n"
        "atexit.register(print, 'first', flush=True)\n"
        "run_exit_handlers()\n"
        "os._exit(0)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"first", b"second"]

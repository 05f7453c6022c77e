"""The only place that uses private parts of aiosqlite.

aiosqlite has no public way to run a function on the thread that owns its connection.
"""

import sqlite3
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def run_on_thread(connection: Any, function: Callable[[sqlite3.Connection], T]) -> T:
    """Call `function` with the `sqlite3` connection inside an aiosqlite connection."""
    result: T = await connection._execute(function, connection._conn)
    return result

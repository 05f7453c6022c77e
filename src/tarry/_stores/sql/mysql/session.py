"""Which servers tarry accepts, and the settings that its statements need.

The server's defaults and its `init_connect` can change any of these. Some need no entry: the driver
sets the character set, names are stored as bytes, times are numbers with no time zone, and each
table names its engine. A read-only default is left alone on purpose: it is how an operator stops
writes, and a write then fails with an error that says so.
"""

import math
import re

from tarry._stores.sql.server.connection import ABANDONED_AFTER

IDLE_TIMEOUT = 28800  # outside a transaction; the pool closes an idle connection long before
_OLDEST_MARIADB = (10, 6)
_OLDEST_MYSQL = (8, 0, 1)

_BOTH: dict[str, object] = {
    # With any other value, a statement can start a transaction that nobody commits.
    "autocommit": 1,
    "completion_type": "'NO_CHAIN'",
    "sql_mode": "'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION'",
    "unique_checks": 1,
    # These would cut results short, or refuse statements on large tables.
    "sql_select_limit": 2**63 - 1,
    "sql_big_selects": 1,  # lifts max_join_size
    "sql_safe_updates": 0,
    "max_sort_length": 1024,  # longer than any key
    "wait_timeout": IDLE_TIMEOUT,
    "net_read_timeout": ABANDONED_AFTER,
    "net_write_timeout": ABANDONED_AFTER,
}
_MARIADB: dict[str, object] = {
    "max_statement_time": 0,  # each call has its own deadline
    # Each would take the place of wait_timeout inside a transaction.
    "idle_transaction_timeout": 0,
    "idle_readonly_transaction_timeout": 0,
    "idle_write_transaction_timeout": 0,
    "in_predicate_conversion_threshold": 0,  # look up a long list of keys one by one
}
_MYSQL: dict[str, object] = {
    "max_execution_time": 0,
    "range_optimizer_max_mem_size": 0,  # look up a long list of keys one by one
}


def refusal(version: str) -> str | None:
    """Why tarry cannot use a server that describes itself as `version`, or None if it can."""
    if "tidb" in version.lower():
        return "it is TiDB, whose SKIP LOCKED takes no locks, so two workers could run one job"
    numbers = tuple(map(int, re.findall(r"\d+", version.removeprefix("5.5.5-"))[:3]))
    if numbers < (_OLDEST_MARIADB if _is_mariadb(version) else _OLDEST_MYSQL):
        return f"its version is {version}; tarry needs MySQL 8 or MariaDB 10.6, or later"
    return None


def settings_statements(version: str, timeout: float) -> list[str]:
    settings = _BOTH | (_MARIADB if _is_mariadb(version) else _MYSQL)
    settings["innodb_lock_wait_timeout"] = 1  # the store tries again until its own timeout
    settings["lock_wait_timeout"] = math.ceil(timeout) + 1
    return [
        f"SET {', '.join(f'{name} = {value}' for name, value in settings.items())}",
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",  # which locks no gaps
        "COMMIT",  # init_connect may have started a transaction
    ]


def _is_mariadb(version: str) -> bool:
    return "mariadb" in version.lower()

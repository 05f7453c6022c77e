"""The settings that tarry's statements need, whatever the server, database or role has as default.

Some defaults need no entry. Values travel in binary, so `extra_float_digits`, `bytea_output`,
`DateStyle` and `array_nulls` change nothing. No statement has a backslash, so neither does
`standard_conforming_strings`. `default_transaction_read_only` is left alone on purpose: it is how
an operator stops writes, and a write then fails with an error that says so.
"""

import math

from tarry._stores.sql.postgres.options import PostgresOptions
from tarry._stores.sql.server.connection import ABANDONED_AFTER
from tarry._stores.sql.statements import Statement

# A queue's statistics are always out of date, so the planner is left one way to run a statement.
_PLANNER = {
    **{f"enable_{s}": "off" for s in ("seqscan", "bitmapscan", "sort", "hashjoin", "mergejoin")},
    **{f"enable_{s}": "on" for s in ("indexscan", "tidscan", "nestloop")},
    "jit": "off",  # a disabled plan step has a huge cost, which would start the compiler
    "max_parallel_workers_per_gather": "0",
}
# With "off", a crash of the server loses jobs whose enqueue has returned.
_COMMIT_TO_DISK = "replace(current_setting('synchronous_commit'), 'off', 'local')"


def settings_statement(
    options: PostgresOptions, timeout: float, version: int, *, local: bool
) -> Statement:
    """A statement that applies the settings to the session, or with `local` to one transaction."""
    settings = _PLANNER | {
        "statement_timeout": "0",  # each call has its own deadline
        "lock_timeout": str(math.ceil(timeout * 1000)),
        "idle_in_transaction_session_timeout": f"{ABANDONED_AFTER}s",
        "tcp_user_timeout": f"{ABANDONED_AFTER}s",  # for a client that stops reading its rows
        "exit_on_error": "off",
    }
    if version >= 17:
        settings["transaction_timeout"] = "0"
    if not local:
        settings["plan_cache_mode"] = "force_generic_plan"
        settings["default_transaction_isolation"] = "read committed"
        if version >= 14:
            settings["idle_session_timeout"] = "0"  # the pool closes idle connections itself

    values = {name: f"'{value}'" for name, value in settings.items()}
    values["synchronous_commit"] = _COMMIT_TO_DISK
    params = []
    for name in ("search_path", "synchronous_commit"):
        if chosen := getattr(options, name):
            values.pop(name, None)
            values[name] = "?"
            params.append(chosen)
    calls = (f"set_config('{name}', {value}, {local})" for name, value in values.items())
    return Statement(f"SELECT {', '.join(calls)}", params)

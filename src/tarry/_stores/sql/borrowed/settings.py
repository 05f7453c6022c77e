"""Settings of a caller's session that would change what tarry's statements do.

tarry changes such a setting only if its value does harm, and only while its own statements run.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class SessionSetting(NamedTuple):
    name: str
    needed: int | str
    harms: Callable[[Any], bool]


# With "off", a NULL in an array is stored as the text "NULL".
ARRAY_NULLS = SessionSetting("array_nulls", "on", lambda value: value == "off")
# Below 1, times are rounded for a driver that reads numbers as text.
FLOAT_DIGITS = SessionSetting("extra_float_digits", "1", lambda value: int(value) < 1)

MYSQL = (
    SessionSetting("sql_select_limit", 2**63 - 1, lambda rows: rows < 2**31),
    SessionSetting("sql_big_selects", 1, lambda on: not on),  # off enforces max_join_size
    SessionSetting("sql_safe_updates", 0, bool),
    SessionSetting("unique_checks", 1, lambda on: not on),
    SessionSetting("sql_mode", "STRICT_ALL_TABLES", lambda modes: "EMPTY_STRING_IS_NULL" in modes),
)


def expression(dialect: str, setting: SessionSetting) -> str:
    """SQL for the setting's current value."""
    return f"@@{setting.name}" if dialect == "mysql" else f"current_setting('{setting.name}')"


def assign(dialect: str, values: Mapping[SessionSetting, int | str]) -> str:
    """A statement that sets these. Each value is a number, or keywords that the server gave."""
    if dialect == "mysql":
        return "SET " + ", ".join(f"{s.name} = {value!r}" for s, value in values.items())
    # Until the end of the transaction only, so that nothing stays in a pooler's session.
    return "SELECT " + ", ".join(f"set_config('{s.name}', {v!r}, true)" for s, v in values.items())

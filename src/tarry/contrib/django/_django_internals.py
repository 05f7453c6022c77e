"""Everything that depends on Django's private details. checks_internals.py and the
project's tests.py test each function.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any


def is_test_run() -> bool:
    """True between Django's `setup_test_environment()` and `teardown_test_environment()`."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def update_result(result: Any, *, return_value: Any, **fields: Any) -> None:
    """Change a `TaskResult`. It is frozen, and its return value has no public setter."""
    for name, value in (fields | {"_return_value": return_value}).items():
        object.__setattr__(result, name, value)


def copy_task(task: Any, **fields: Any) -> Any:
    """Like `task.using()`, but without validation. Settings may change after a job is stored."""
    task = copy.copy(task)
    for name, value in fields.items():
        object.__setattr__(task, name, value)
    return task


def wraps_a_test(block: Any) -> bool:
    """Whether this is one of the `atomic()` blocks that a `TestCase` puts around its tests."""
    return bool(block._from_testcase)


def atomic_depth(connection: Any) -> int:
    return len(connection.atomic_blocks)


def will_roll_back(connection: Any) -> bool:
    """Whether the innermost `atomic()` block rolls back even if it ends without an error."""
    return bool(connection.needs_rollback or connection.closed_in_transaction)


def is_real_commit(connection: Any) -> bool:
    """Whether the innermost `atomic()` block is the transaction, and not a savepoint in one."""
    return not connection.savepoint_ids


def first_on_commit(connection: Any, callback: Callable[[], None]) -> None:
    """Like `on_commit`, but before the callbacks that are already registered."""
    connection.on_commit(callback)
    connection.run_on_commit.insert(0, connection.run_on_commit.pop())

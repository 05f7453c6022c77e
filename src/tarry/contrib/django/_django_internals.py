"""Everything that depends on Django's private details. checks_internals.py tests each function."""

import copy
import sys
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

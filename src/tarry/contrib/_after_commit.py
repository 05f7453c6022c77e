"""Code that both `enqueue_after_commit` functions use."""

from collections.abc import Sequence
from typing import Any

from tarry._errors import InvalidArgument
from tarry._jobs.api.call import Call
from tarry._jobs.api.enqueue import Submission


def submission(calls: Sequence[Call[Any]]) -> Submission:
    """Check the calls now. After the commit it would be too late to refuse them."""
    if not isinstance(calls[0], Call):
        raise InvalidArgument(
            f"enqueue_after_commit() takes calls from a task's prepare(), "
            f"got a {type(calls[0]).__name__}"
        )
    checked = Submission(calls[0]._engine, calls, None)
    if checked.connection is not None:
        raise InvalidArgument("a call with connection= joins that transaction: enqueue it directly")
    return checked

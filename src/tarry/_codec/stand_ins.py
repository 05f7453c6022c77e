"""Values that stand in for a plain one, such as numpy scalars and Django's lazy strings."""

import sys
from collections import UserList, UserString
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from typing import Any

_NUMPY_ITEMS = (bool, int, float, str, bytes)
_NUMPY_TIMES = (date, datetime, timedelta)


def plain_value(value: Any) -> Any:
    """Return the plain value that equals `value`, or `value` itself if there is none."""
    cls = type(value)
    if cls in (dict, bytes, timedelta):
        return value
    if (numpy := sys.modules.get("numpy")) and issubclass(cls, numpy.generic):
        # A time in nanoseconds gives an int, and a missing time gives None.
        allowed = _NUMPY_TIMES if value.dtype.kind in "mM" else _NUMPY_ITEMS
        return item if type(item := value.item()) in allowed else value
    if django := sys.modules.get("django.utils.functional"):
        if issubclass(cls, django.Promise):
            return _if_equal(str(value), value)
        if issubclass(cls, django.LazyObject):
            value.__class__  # noqa: B018 - reading any attribute makes the wrapped object
            return value._wrapped
    if issubclass(cls, UserString | UserList):
        return value.data
    if issubclass(cls, Mapping):
        return _if_equal(dict(value.items()), value)  # a multi-dict's items() leave values out
    if issubclass(cls, bytes | memoryview):
        return _if_equal(bytes(value), value)
    if issubclass(cls, timedelta):
        return _if_equal(timedelta(value.days, value.seconds, value.microseconds), value)
    return value


def _if_equal(plain: Any, value: Any) -> Any:
    return plain if value == plain else value

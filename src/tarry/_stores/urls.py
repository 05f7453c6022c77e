"""Moved to `tarry._stores.common.url`."""

from tarry._stores.common.url import redact

__all__ = ["redact"]

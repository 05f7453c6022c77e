"""Keeping passwords out of messages."""

import re

# Greedy up to the last "@", because people paste passwords without escaping them.
_USERINFO = re.compile(r"^((?:[^:/@]*:/+)?[^:]*):(?!//).*@", re.DOTALL)
_PARAMETER = re.compile(r"((?:password|passwd|pwd|secret)\s*=\s*)[^&\s]*", re.IGNORECASE)


def redact(url: str) -> str:
    """`url` with any password starred out, even if it is malformed."""
    return _USERINFO.sub(r"\1:***@", _PARAMETER.sub(r"\1***", url))

"""The standard streams of the `tarry` command."""

import io
import sys


def use_utf8() -> None:
    """On Windows, Python writes to a file or a pipe in a code page that lacks most characters."""
    if sys.platform == "win32":
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)

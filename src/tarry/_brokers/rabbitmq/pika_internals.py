"""Everything that depends on pika's private details. A test checks each against the real pika."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

import pika
from pika.exceptions import ConnectionOpenAborted

_muted: ContextVar[bool] = ContextVar("tarry_pika_muted", default=False)


def abort(connection: pika.SelectConnection) -> None:
    """Close the socket without waiting for the broker. pika has no public call for this."""
    if connection._opened:
        connection._terminate_stream(ConnectionOpenAborted())


def root_cause(error: BaseException) -> str:
    """Describe why a connection failed. pika wraps the cause in up to three other errors."""
    for inner in (*error.args[:1], *getattr(error, "exceptions", ())[-1:]):
        if isinstance(inner, BaseException):
            return root_cause(inner)
    return repr(getattr(error, "exception", error))


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Hide pika's log lines on this thread. It logs pages where tarry reports one line."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def _is_shown(record: logging.LogRecord) -> bool:
    reports_discarded_message = record.name == "pika.channel" and record.levelno >= logging.ERROR
    return reports_discarded_message or not _muted.get()


for _name in list(logging.root.manager.loggerDict):
    if _name.startswith("pika."):
        logging.getLogger(_name).addFilter(_is_shown)

"""Collecting what a job writes through `logging`."""

import logging
import os
import threading
from collections import deque
from functools import cache

import msgspec

from tarry._core.checks import printable
from tarry._core.cipher import Cipher
from tarry._jobs.model.current import CURRENT_RUN
from tarry._jobs.model.job_log import CHUNK_BYTES, MAX_LOG_BYTES, Entry, LogChunk

_LONGEST_MESSAGE = 8000  # characters
_BYTES_PER_ENTRY = 32  # beside its message

_formatter = logging.Formatter()
_worker_pids: set[int] = set()  # a process that a job forks must not write to the worker's socket


class LogBuffer:
    """The lines of one run that have not been sent yet. It keeps the newest."""

    def __init__(self, cipher: Cipher, attempt: int) -> None:
        self._cipher, self._attempt = cipher, attempt
        self._lock = threading.RLock()  # a signal handler or a finalizer may log too
        self._entries: list[Entry] = []
        self._chunks: deque[LogChunk] = deque(maxlen=MAX_LOG_BYTES // CHUNK_BYTES + 2)
        self._size = self._count = 0

    def add(self, entry: Entry) -> None:
        with self._lock:
            self._entries.append(entry)
            self._size += len(entry[2]) + _BYTES_PER_ENTRY
            if self._size >= CHUNK_BYTES:
                self._seal()

    def take(self) -> list[LogChunk]:
        with self._lock:
            if self._entries:
                self._seal()
            return [self._chunks.popleft() for _ in range(len(self._chunks))]

    def _seal(self) -> None:
        entries, self._entries, self._size, self._count = self._entries, [], 0, self._count + 1
        data = self._cipher.seal(msgspec.json.encode(entries))
        self._chunks.append(LogChunk(self._count - 1, self._attempt, data))


def install() -> None:
    """Pass each record that a job logs in this process to the `_on_log` of its run."""
    _install_once()
    _worker_pids.add(os.getpid())


@cache
def _install_once() -> None:
    # A handler would miss the loggers that do not propagate. It would also stop `basicConfig` from
    # working, and `dictConfig` would remove it.
    call_handlers = logging.Logger.callHandlers

    def call_handlers_and_capture(self: logging.Logger, record: logging.LogRecord) -> None:
        call_handlers(self, record)  # first, so that filters can take secrets out of the record
        run = CURRENT_RUN.get(None)
        if run and run._on_log and run._task.policy.logs and _is_the_jobs(record):
            run._on_log(run, (record.created, printable(record.levelname)[:50], _message(record)))

    logging.Logger.callHandlers = call_handlers_and_capture  # type: ignore[method-assign]


def _is_the_jobs(record: logging.LogRecord) -> bool:
    return str(record.name).partition(".")[0] != "tarry" and os.getpid() in _worker_pids


def _message(record: logging.LogRecord) -> str:
    try:
        text = record.getMessage()
        if record.exc_info and record.exc_info[0]:
            text += "\n" + (record.exc_text or _formatter.formatException(record.exc_info))
    except Exception as error:  # as in `logging`, a wrong format does not fail the caller
        text = f"(a message that could not be formatted: {type(error).__name__})"
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE // 2]} [cut] {text[-_LONGEST_MESSAGE // 2 :]}"
    return printable(text, keep="\n\t")

"""The messages between the supervisor and its children."""

import contextlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec

from tarry import _errors as errors
from tarry._jobs.model.job_log import LogChunk
from tarry._jobs.model.metadata import ProgressReport
from tarry._jobs.model.requests import DONE, Answer, Request
from tarry._jobs.runtime.outcome import Outcome, RunKey
from tarry._stores.contract import Claimed, Success
from tarry._worker.platform.interface import ByteStream

# A reply names its error by the position of the first of these that fits.
_ERRORS = (
    errors.LeaseLost, errors.StoreUnavailable, errors.FileGone, errors.TooLarge, errors.ConfigError,
    errors.InvalidArgument, errors.InvalidState, errors.JobNotFound, errors.TarryError,
)  # fmt: skip


class _Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Start(_Message):
    token: str
    jobs: list[Claimed]
    slots: int  # how many jobs the child may run at once from now on


class Interrupt(_Message):
    id: str
    token: str


class Ready(_Message):
    tasks: list[str]  # those that the child knows


class Started(_Message):
    """Sent just before the code of a job runs, if the job has a timeout or runs alone."""

    id: str
    token: str
    timeout: float | None  # as the child's code has it, which may be newer than the supervisor's
    is_async: bool


class Report(_Message):
    successes: list[Success]
    outcomes: list[Outcome]
    progress: list[tuple[str, str, ProgressReport]]
    durations: list[tuple[str, float]] = []  # each job's task and seconds, from an isolated child
    retiring: bool = False  # an isolated child starts no more jobs, and must be replaced
    logs: list[tuple[str, str, list[LogChunk]]] = []


class Requests(_Message):
    items: list[tuple[int, Request]]  # each with a number, which its reply repeats


class Reply(msgspec.Struct, array_like=True, gc=False):
    number: int
    answer: Answer | None = None  # None if it is empty
    error: tuple[int, str] | None = None
    unanswered: bool = False  # made by the child itself, when it has no supervisor to ask

    @classmethod
    def of(cls, number: int, result: Answer | Exception) -> "Reply":
        if not isinstance(result, Exception):
            return cls(number, None if result is DONE else result)
        for position, kind in enumerate(_ERRORS):
            if isinstance(result, kind):
                return cls(number, error=(position, str(result)))
        return cls.of(number, errors.TarryError(f"the worker's supervisor raised {result!r}"))

    def unwrap(self) -> Answer:
        if self.error:
            raise _ERRORS[self.error[0]](self.error[1])
        return self.answer or DONE


class Replies(_Message):
    items: list[Reply]


Command = Start | Interrupt | Replies
Event = Ready | Started | Report | Requests

_encode = msgspec.msgpack.Encoder().encode


def send(stream: ByteStream, message: Command | Event) -> None:
    data = _encode(message)
    stream.sendall(len(data).to_bytes(8) + data)


def receive(stream: ByteStream, kind: Any) -> Iterator[Any]:
    """Messages, until the other side is gone."""
    return chain.from_iterable(receive_batches(stream, kind))


def receive_batches(stream: ByteStream, kind: Any) -> Iterator[list[Any]]:
    """The same, with the messages that arrived together in one list."""
    decode, data = msgspec.msgpack.Decoder(kind).decode, bytearray()
    with contextlib.suppress(ConnectionError):
        while more := stream.recv(1 << 16):
            data += more
            messages, start = [], 0
            while (end := start + 8 + int.from_bytes(data[start : start + 8])) <= len(data):
                messages.append(decode(data[start + 8 : end]))
                start = end
            if messages:
                del data[:start]
                yield messages


def merge(events: list[Event]) -> list[Event]:
    """Join the reports into one, and leave out the starts of the jobs that they end."""
    if len(events) == 1:
        return events
    merged: list[Event] = []
    starts: list[Started] = []
    report: Report | None = None
    for event in events:
        if type(event) is Started:
            starts.append(event)
        elif type(event) is not Report:
            merged.append(event)
        elif report is None:
            report = event
        else:
            report.successes += event.successes
            report.outcomes += event.outcomes
            report.progress += event.progress
            report.durations += event.durations
            report.logs += event.logs
            report.retiring |= event.retiring
    if report is None:
        return events
    ended: set[RunKey] = {(success.id, success.token) for success in report.successes}
    ended |= {(outcome.id, outcome.token) for outcome in report.outcomes}
    return [*merged, report, *[start for start in starts if (start.id, start.token) not in ended]]

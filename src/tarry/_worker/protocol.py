"""The messages between the supervisor and its children."""

import socket
from collections.abc import Iterator
from typing import Any

import msgspec

from tarry._errors import ConfigError, FileGone, LeaseLost, StoreUnavailable, TarryError, TooLarge
from tarry._jobs.model.metadata import ProgressReport
from tarry._jobs.model.requests import Answer, Request
from tarry._jobs.runtime.outcome import Outcome
from tarry._stores.contract import Claimed, Success

# A reply names its error by the position of the first of these that fits.
_ERRORS = (LeaseLost, StoreUnavailable, FileGone, TooLarge, ConfigError, TarryError)


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    token: str
    jobs: list[Claimed]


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


class Requests(_Message):
    items: list[tuple[int, Request]]  # each with a number, which its reply repeats


class Reply(msgspec.Struct, array_like=True, gc=False):
    number: int
    answer: Answer = None
    error: tuple[int, str] | None = None
    unanswered: bool = False  # made by the child itself, when it has no supervisor to ask

    @classmethod
    def of(cls, number: int, result: Answer | Exception) -> "Reply":
        if not isinstance(result, Exception):
            return cls(number, result)
        for position, kind in enumerate(_ERRORS):
            if isinstance(result, kind):
                return cls(number, error=(position, str(result)))
        return cls.of(number, TarryError(f"the worker's supervisor raised {result!r}"))

    def unwrap(self) -> Answer:
        if self.error:
            raise _ERRORS[self.error[0]](self.error[1])
        return self.answer


class Replies(_Message):
    items: list[Reply]


Command = Start | Interrupt | Replies
Event = Ready | Started | Report | Requests

_encode = msgspec.msgpack.Encoder().encode


def send(sock: socket.socket, message: Command | Event) -> None:
    data = _encode(message)
    sock.sendall(len(data).to_bytes(8) + data)


def receive(sock: socket.socket, kind: Any) -> Iterator[Any]:
    """Messages, until the other side is gone."""
    decode = msgspec.msgpack.Decoder(kind).decode
    with sock.makefile("rb") as stream:
        try:
            while len(header := stream.read(8)) == 8:
                size = int.from_bytes(header)
                if len(data := stream.read(size)) < size:
                    return
                yield decode(data)
        except ConnectionError:
            return

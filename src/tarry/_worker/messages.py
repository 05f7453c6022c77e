"""What the supervisor and its children say to each other."""

import socket
from collections.abc import Iterator
from typing import Any

import msgspec

from tarry._jobs.notes import Reached
from tarry._jobs.outcomes import Outcome
from tarry._stores.contract import Claimed, Success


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


class Began(_Message):
    """The clock of a job with a timeout has started."""

    id: str
    token: str
    timeout: float  # as the child's code has it, which may be newer than the supervisor's
    is_async: bool


class Report(_Message):
    successes: list[Success]
    outcomes: list[Outcome]
    progress: list[tuple[str, str, Reached]]


Order = Start | Interrupt
News = Ready | Began | Report

_encode = msgspec.msgpack.Encoder().encode


def send(link: socket.socket, message: Order | News) -> None:
    data = _encode(message)
    link.sendall(len(data).to_bytes(8) + data)


def receive(link: socket.socket, kind: Any) -> Iterator[Any]:
    """Messages, until the other side is gone."""
    decode = msgspec.msgpack.Decoder(kind).decode
    with link.makefile("rb") as stream:
        try:
            while len(header := stream.read(8)) == 8:
                size = int.from_bytes(header)
                if len(data := stream.read(size)) < size:
                    return
                yield decode(data)
        except ConnectionError:
            return

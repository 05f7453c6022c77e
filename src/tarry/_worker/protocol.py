"""The messages between the supervisor and its children."""

import socket
from collections.abc import Iterator
from typing import Any

import msgspec

from tarry._jobs.model.metadata import ProgressReport
from tarry._jobs.runtime.outcome import Outcome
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


Command = Start | Interrupt
Event = Ready | Started | Report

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

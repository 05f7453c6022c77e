"""All that a worker asks of the operating system."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tarry._worker.platform.permits import PermitIssuer, PermitTaker


class ByteStream(Protocol):
    def sendall(self, data: bytes, /) -> None:
        """Raise `OSError` if the other side is gone."""

    def recv(self, most: int, /) -> bytes:
        """Wait for bytes. Return none, or raise `ConnectionError`, if the other side is gone."""


class ProcessTree(ABC):
    """A process and the programs that it starts. All of them die with this process."""

    pid: int

    @abstractmethod
    def poll(self) -> int | None:
        """Return its exit status, or None while it runs."""

    @abstractmethod
    def kill(self) -> None:
        """Kill it and its programs."""

    @abstractmethod
    def close(self) -> int:
        """Give it a moment to exit, kill what is left, and return its exit status."""


class WorkerTree(ProcessTree):
    """A whole worker, as `--reload` runs it."""

    @abstractmethod
    def request_stop(self) -> None:
        """Make it call the function that it gave to `System.on_stop_request`."""


class ChildTree(ProcessTree):
    """A worker's child, and the stream to it. One thread sends, and another one receives."""

    stream: ByteStream
    permits: PermitIssuer | None  # an isolated child has them; the caller closes them

    @abstractmethod
    def end_sending(self) -> None:
        """Make the child's `recv` see the end."""

    @abstractmethod
    def end_receiving(self) -> None:
        """After its death, make `recv` end once all is read, even if a program holds the stream.

        It may have to be called again.
        """

    @abstractmethod
    def close_stream(self) -> None:
        """Call it after `close`, when no thread uses the stream any more."""


class ProcessStarter(ABC):
    """Starts processes. Its helper processes start on first use."""

    @abstractmethod
    def start_child(self, slots: int, isolated: bool) -> ChildTree:
        """Run the command with two more arguments, which are for `System.connect`."""

    @abstractmethod
    def start_worker(self) -> WorkerTree:
        """Run the command, which must call `System.on_stop_request` before any other work."""

    def check(self) -> None:  # noqa: B027
        """Look after the helper processes."""

    def stop_starting(self) -> None:  # noqa: B027
        """Make a `start_child` that is waiting give up."""

    def close(self) -> None:  # noqa: B027
        """End the helper processes."""


class ChildSide(NamedTuple):
    stream: ByteStream
    permits: PermitTaker | None
    slots: int


class System(ABC):
    @abstractmethod
    def starter(self, arguments: Sequence[str]) -> ProcessStarter:
        """Return what runs this Python with these arguments."""

    @abstractmethod
    def connect(self, handles: str, slots: str) -> ChildSide:
        """The first call of a child. From then on, only its supervisor ends it."""

    @abstractmethod
    def on_stop_request(self, callback: Callable[[], None]) -> None:
        """The first call of a worker. `callback` is called for each Ctrl-C or its like."""

    @abstractmethod
    def describe_exit(self, status: int) -> str:
        """Return words that can follow "the process"."""

    @abstractmethod
    def loop_class(self) -> type[asyncio.BaseEventLoop]:
        """Return the kind of event loop for async jobs."""

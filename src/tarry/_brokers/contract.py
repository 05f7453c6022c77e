"""What every broker provides: a confirmed publish, and batches that stay until acknowledged.

A broker knows nothing of jobs, and may deliver a message more than once. It raises
`BrokerUnavailable` once it has been silent for `timeout` seconds, and `ConfigError` for a set-up
that can never work.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from concurrent.futures import Future

from tarry._errors import BrokerUnavailable, ConfigError

BATCH = 1000  # the most messages that a consumer holds of one queue
BATCH_BYTES = 4 << 20

Message = tuple[str, bytes]  # the queue, and the body


def check_queue(queue: str) -> str:
    # Kafka's rule for topics. It holds for every broker, so that one can replace another.
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", queue):
        raise ConfigError(
            f"the queue of a task with via='broker' must be named with at most 200 ASCII letters, "
            f"digits, '.', '_' or '-', got {queue!r}"
        )
    return queue


class Consumer(ABC):
    """For one thread. After an error it is closed, and another is made."""

    @abstractmethod
    def receive(self, queues: Collection[str], wait: float) -> list[Message]:
        """A bounded batch from `queues`, or none after about `wait` seconds.

        Call it at least once a second, if need be with no queue, to stay connected. Messages of
        the queues left out stay with the broker, however long that lasts.
        """

    @abstractmethod
    def acknowledge(self) -> None:
        """Let the broker forget all that `receive` has returned."""

    @abstractmethod
    def is_drained(self, queues: Collection[str]) -> bool:
        """Whether no message of `queues` waits, at the broker or on its way here."""

    @abstractmethod
    def close(self) -> None:
        """Hand back whatever has not been acknowledged. It never raises."""


class Broker(ABC):
    """Constructing one does no I/O. It is safe across threads and `fork`."""

    description: str  # the address without credentials, for logs and errors

    def __init__(self, namespace: str, timeout: float) -> None:
        self.prefix = f"tarry.{namespace}."  # before a queue's name at the broker
        self.timeout = timeout

    @abstractmethod
    def publish(self, queue: str, message_id: str, body: bytes, may_block: bool) -> Future[None]:
        """The future succeeds only once the broker has the message durably."""

    @abstractmethod
    def consumer(self, queues: Collection[str]) -> Consumer:
        """It shares the messages of `queues` with all other consumers."""

    @abstractmethod
    def backlog(self, queues: Collection[str]) -> dict[str, int]:
        """How many messages wait in each queue."""

    @abstractmethod
    def close(self) -> None:
        """Release connections and threads. A later call opens them again."""

    def unavailable(self, why: object) -> BrokerUnavailable:
        return BrokerUnavailable(f"the broker {self.description} is unavailable: {why}")

    def unconfirmed(self, why: str = "") -> BrokerUnavailable:
        return self.unavailable(f"no confirmation in {self.timeout:g} s{why and f' ({why})'}")


def promise() -> Future[None]:
    """A future that a caller who stops waiting cannot cancel, so it can always be resolved."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future

"""What every broker provides: a confirmed publish, and messages that stay until acknowledged.

A broker knows nothing about jobs, and may deliver a message more than once. It raises
`BrokerUnavailable` when it has not answered for `timeout` seconds. It raises `ConfigError` for a
set-up that can never work.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from concurrent.futures import Future

from tarry._errors import BrokerUnavailable, ConfigError, TarryError

BATCH = 1000  # the most messages that a consumer holds from one queue
BATCH_BYTES = 4 << 20

BrokerMessage = tuple[str, bytes]  # the queue, and the body


def check_queue(queue: str) -> str:
    # This is Kafka's rule for topics. It applies to every broker, so that one can replace another.
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", queue):
        raise ConfigError(
            f"the queue of a task with via='broker' must be named with at most 200 ASCII letters, "
            f"digits, '.', '_' or '-', got {queue!r}"
        )
    return queue


class BrokerConsumer(ABC):
    """Receives messages, on one thread. After an error, close it and make a new one."""

    @abstractmethod
    def receive(self, queues: Collection[str], wait: float) -> list[BrokerMessage]:
        """Return a bounded batch from `queues`, or an empty one after about `wait` seconds.

        Call this at least once a second to stay connected, with no queues if necessary. The
        messages of other queues stay at the broker, for any length of time.
        """

    @abstractmethod
    def acknowledge(self) -> None:
        """Tell the broker that every message which `receive` has returned is stored."""

    @abstractmethod
    def is_drained(self, queues: Collection[str]) -> bool:
        """True if no message of `queues` is at the broker or on its way to this consumer."""

    @abstractmethod
    def close(self) -> None:
        """Return the unacknowledged messages to the broker, and disconnect. Never raises."""


class Broker(ABC):
    """The constructor makes no connection. A broker is safe to use across threads and `fork`."""

    description: str  # the address without credentials, for logs and errors

    def __init__(self, namespace: str, timeout: float) -> None:
        self.prefix = f"tarry.{namespace}."  # comes before a queue's name at the broker
        self.timeout = timeout

    @abstractmethod
    def publish(self, queue: str, message_id: str, body: bytes, may_block: bool) -> Future[None]:
        """Send a message. The future succeeds only when the broker has stored it durably."""

    @abstractmethod
    def consumer(self, queues: Collection[str]) -> BrokerConsumer:
        """Make a consumer, which shares the messages of `queues` with all other consumers."""

    @abstractmethod
    def backlog(self, queues: Collection[str]) -> dict[str, int]:
        """Count the messages that wait in each queue."""

    @abstractmethod
    def close(self) -> None:
        """Release connections and threads. A later call opens them again."""

    def unavailable(self, reason: object) -> BrokerUnavailable:
        return BrokerUnavailable(f"the broker {self.description} is unavailable: {reason}")

    def refused(self, reason: object) -> ConfigError:
        return ConfigError(f"the broker {self.description} refused: {reason}")

    def unconfirmed(self, queue: str, reason: str = "") -> TarryError:
        """The error for a publish to `queue` that was not confirmed in time."""
        text = f"it did not confirm a message for {self.prefix}{queue} in {self.timeout:g} s"
        return self.unavailable(f"{text} ({reason})" if reason else text)


def uncancellable_future() -> Future[None]:
    """A caller who stops waiting cannot cancel this future, so setting its result never fails."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future

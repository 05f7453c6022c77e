"""What the engine needs from a message broker. `tarry._brokers` implements it."""

from typing import Protocol, TypeVar

CallT = TypeVar("CallT", contravariant=True)
JobT = TypeVar("JobT", covariant=True)


class BrokerPort(Protocol[CallT, JobT]):
    def accepts(self, call: CallT) -> bool: ...

    def send(self, call: CallT, job_id: str) -> JobT: ...

    async def asend(self, call: CallT, job_id: str) -> JobT: ...

    def backlog(self) -> dict[str, int]:
        """Return the number of messages that wait, by queue."""

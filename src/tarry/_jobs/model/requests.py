"""What a running job asks of the store. In a worker, the supervisor does it for all jobs."""

from typing import Protocol

import msgspec


class _Request(msgspec.Struct, tag=True, array_like=True, gc=False):
    id: str
    token: str


class SaveStep(_Request):
    name: str
    value: bytes  # as it is stored
    files: list[str]  # those that the value refers to


class ReadSteps(_Request):
    names: list[str]


Request = SaveStep | ReadSteps
Answer = dict[str, bytes] | None  # for `ReadSteps`, the stored values by name


class Link(Protocol):
    """Carries out a request, and raises what that raised. A write is durable when it returns."""

    def ask(self, request: Request) -> Answer: ...

    async def aask(self, request: Request) -> Answer: ...

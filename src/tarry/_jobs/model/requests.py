"""What a running job asks of the store. In a worker, the supervisor does it for all jobs."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from tarry._jobs.model.steps import ChildResult, StepEntry
from tarry._stores.contract import NewJob


class _Request(msgspec.Struct, tag=True, array_like=True, gc=False):
    id: str
    token: str


class ReadRecords(_Request):
    keys: list[str]


class ReadChildren(_Request):
    ids: list[str]


class _StepRequest(_Request):
    number: int
    entry: StepEntry


class SaveStep(_StepRequest):
    """Store the entry. Its times are then set by the store's clock."""

    age: float | None = None  # the seconds since the step began, unless the entry says when
    files: list[str] = []  # those that the value refers to
    backoff: float | None = None  # how long the step waits for its next attempt
    children_ended: bool = False


class CheckWait(_StepRequest):
    """Store the entry of a new wait, and end the wait if it is over. Answers with the entry."""

    delay: float | None = None  # sets `until`


class ChildCall(msgspec.Struct, array_like=True, gc=False):
    job: NewJob
    timed: bool  # see `CallSettings`
    is_plain: bool


class StartChildren(_StepRequest):
    """Store the entry and its children together. Answers with the entry."""

    calls: list[ChildCall]


class ReplayChildren(_StepRequest):
    """Replay the children that did not succeed. Answers with the entry."""


Read = ReadRecords | ReadChildren
Write = SaveStep | CheckWait | StartChildren | ReplayChildren
Request = Read | Write


class Answer(msgspec.Struct, array_like=True, gc=False):
    entry: StepEntry | None = None
    records: dict[str, bytes] = {}
    results: list[ChildResult] = []


DONE = Answer()


class Link(Protocol):
    """Carries out a request, and raises what that raised. A write is durable when it returns."""

    def ask(self, request: Request) -> Answer: ...

    async def aask(self, request: Request) -> Answer: ...

    def tell_if_slow(self, key: object, request: Callable[[], SaveStep]) -> None:
        """Make this request a moment from now, unless `forget` comes first. Nobody waits for it."""

    def forget(self, key: object) -> None: ...

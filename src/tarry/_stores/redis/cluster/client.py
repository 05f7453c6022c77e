"""Requests to one partition: waiting for locks, and asking all partitions of a node at once."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from tarry._errors import StoreUnavailable
from tarry._stores.partial_outage import PartDown, is_skipping
from tarry._stores.redis.client import RedisClient
from tarry._stores.redis.cluster.nodes import Nodes, SlotRoute
from tarry._stores.redis.errors import Locked
from tarry._stores.redis.scripts import Argument, Script, counted
from tarry._stores.timeouts import call_timeout, until, with_timeout


class _Survey:
    def __init__(self, prefixes: Sequence[bytes]) -> None:
        self.unasked = set(prefixes)
        self.replies: dict[bytes, list[Any] | None] = {}


_survey: ContextVar[_Survey | None] = ContextVar("tarry_survey", default=None)


@contextlib.contextmanager
def together(prefixes: Sequence[bytes]) -> Iterator[None]:
    """Inside, the first script of each partition must be the same, with the same arguments.

    It is sent once to each node. So the requests of an idle worker do not grow with partitions.
    """
    token = _survey.set(_Survey(prefixes))
    try:
        yield
    finally:
        _survey.reset(token)


class AnyNodeClient(RedisClient):
    """For a command that every primary can answer. If one is silent, it asks another."""

    def execute(self, *command: Argument) -> Any:
        timeout = call_timeout(self.timeout)
        deadline = time.monotonic() + timeout
        with contextlib.suppress(StoreUnavailable), until(deadline - timeout / 2):
            return super().execute(*command)
        with until(deadline):
            return super().execute(*command)


class PartitionClient(RedisClient):
    """`recover` ends the transaction of a process that has died or stalled."""

    def __init__(
        self,
        nodes: Nodes,
        prefix: bytes,
        timeout: float,
        recover: Callable[["PartitionClient", Locked], None],
    ) -> None:
        super().__init__(nodes.config, prefix, timeout, SlotRoute(nodes, [prefix]))
        self._nodes, self._recover = nodes, recover

    @property
    def is_down(self) -> bool:
        return self.prefix in self._nodes.down

    def check_reachable(self) -> None:
        if self.is_down and is_skipping():
            raise PartDown(f"a primary of {self.description} is down, or its slot is being moved")

    def run_script(self, script: Script, *arguments: Argument, since: float | None = None) -> Any:
        self.check_reachable()
        if (survey := _survey.get()) and (reply := self._from_survey(survey, script, arguments)):
            return reply[0]
        deadline, pause = time.monotonic() + call_timeout(self.timeout), 0.0002
        while True:
            try:
                return self.run_once(script, *arguments, since=since)
            except Locked as lock:
                if lock.is_overdue:
                    self._recover(self, lock)
                elif time.monotonic() > deadline:
                    raise
                time.sleep(pause)
                pause = min(1.5 * pause, 0.02)

    def run_once(self, script: Script, *arguments: Argument, since: float | None = None) -> Any:
        """Raises `Locked` instead of waiting."""
        self.check_reachable()
        return super().run_script(script, *arguments, since=since)

    def execute(self, *command: Argument) -> Any:
        self.check_reachable()
        return super().execute(*command)

    def _from_survey(
        self, survey: _Survey, script: Script, arguments: Sequence[Argument]
    ) -> list[Any] | None:
        owners = self._nodes.owners
        if self.prefix in survey.unasked and owners:
            near = [prefix for prefix in survey.unasked if owners[prefix] == owners[self.prefix]]
            survey.unasked.difference_update(near)
            if len(near) > 1:
                replies = self._request(script.on_many, b"", (*counted(near), *arguments), None)
                survey.replies.update(zip(near, replies, strict=True))
        survey.unasked.discard(self.prefix)
        return survey.replies.pop(self.prefix, None)

    def _request(
        self, script: Script | None, key: bytes, arguments: Sequence[Argument], since: float | None
    ) -> Any:
        if not is_skipping():
            return super()._request(script, key, arguments, since)
        # A silent primary must not use up the worker's lease.
        return with_timeout(call_timeout(self.timeout / 3), super()._request)(
            script, key, arguments, None
        )

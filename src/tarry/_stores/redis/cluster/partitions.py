"""The partitions of a namespace, and asking all of them."""

import contextlib
import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from tarry._errors import ConfigError, StoreUnavailable
from tarry._stores.partial_outage import leave_out, skipping_outages
from tarry._stores.redis import scripts
from tarry._stores.redis.cluster import layout
from tarry._stores.redis.cluster.client import AnyNodeClient, PartitionClient, together
from tarry._stores.redis.cluster.nodes import Nodes, SlotRoute
from tarry._stores.redis.config import RedisConfig
from tarry._stores.redis.connector import PARTITIONED, Connector
from tarry._stores.redis.errors import Locked
from tarry._stores.redis.notifier import RedisNotifier
from tarry._stores.redis.snapshot import SlotSnapshot
from tarry._stores.redis.store import SlotStore, channel_of, namespace_prefix
from tarry._stores.redis.transaction import Reads
from tarry._stores.timeouts import call_timeout, until

T = TypeVar("T")


class Partition(SlotStore):
    client: PartitionClient

    def read(self, keys: Collection[str]) -> dict[str, bytes]:
        """By a script, so that it waits for locks."""
        return self.load(Reads([], [*keys], False)).begin().records if keys else {}

    def load(self, reads: Reads) -> SlotSnapshot:
        return SlotSnapshot.load(self.client, self.names, reads)

    def migrate(self) -> tuple[int, int]:
        found: int = self.client.run_script(scripts.MIGRATE, 1)
        return found, scripts.BASE_FORMAT


class Partitions:
    def __init__(self, config: RedisConfig, namespace: str, timeout: float, migrate: bool) -> None:
        self.count, self._migrate, self._is_open = config.partitions, migrate, False
        base, prefixes = namespace_prefix(namespace), layout.prefixes(namespace, self.count)
        self.nodes = Nodes(config, Connector(config, base, migrate), [*prefixes, base])
        self.any_node = AnyNodeClient(config, b"", timeout, SlotRoute(self.nodes, prefixes))
        self.notifier = RedisNotifier(self.any_node, channel_of(namespace, config.db))
        *stores, self._base = (
            Partition(PartitionClient(self.nodes, prefix, timeout, self.recover), self.notifier)
            for prefix in [*prefixes, base]
        )
        self._all, self._copies = stores[: self.count], stores[self.count :]

    @property
    def all(self) -> list[Partition]:
        self._open()
        return self._all

    @property
    def copies(self) -> list[Partition]:
        """Where the replicated records are."""
        self._open()
        return self._copies

    def is_down(self, index: int) -> bool:
        return self._all[index].client.is_down

    def _open(self) -> None:
        """Make sure that all processes agree on the number of partitions."""
        if self._is_open:
            return
        deadline = time.monotonic() + call_timeout(self.any_node.timeout)
        self.any_node.execute(b"PING")
        for copy in self._copies:  # any of them, so a process can start while a primary is down
            with skipping_outages(), until(deadline), contextlib.suppress(StoreUnavailable):
                if found := copy.client.run_script(scripts.MIGRATE, 0):
                    self.nodes.connector.refuse_newer_format(found)
                    self._is_open = True
                    return
        with until(deadline):
            self.set_up(self._migrate)

    def set_up(self, migrate: bool) -> int:
        """Return the format that the namespace had before."""
        client, own = self._base.client, PARTITIONED + self.count
        is_new = migrate and client.execute(b"HSETNX", client.prefix + b"meta", b"format", own)
        found = client.run_script(scripts.MIGRATE, 0)
        if not found:
            raise self.nodes.connector.not_set_up()
        if found != own:
            self.nodes.connector.refuse_newer_format(found)
            raise ConfigError(
                f"This namespace of {client.description} has no partitions. Choose a new "
                "namespace, and move the data there with `tarry copy`"
            )
        for copy in self._copies:
            copy.migrate()
        self._is_open = True
        return 0 if is_new else scripts.BASE_FORMAT

    def now(self) -> float:
        self._open()
        return self.any_node.now()

    def by_job(self, items: Iterable[T], job_id: Callable[[T], str]) -> dict[int, list[T]]:
        groups, last, group = defaultdict[int, list[T]](list), None, list[T]()
        for item in items:
            if (start := job_id(item)[:24]) != last:  # neighbours are mostly together
                last, group = start, groups[layout.of_job(start, self.count)]
            group.append(item)
        return groups

    def by_record(self, keys: Iterable[str]) -> dict[int, list[str]]:
        groups = defaultdict[int, list[str]](list)
        for key in keys:
            groups[layout.of_record(key, self.count)].append(key)
        return groups

    def ask_all(self, ask: Callable[[Partition], T]) -> dict[int, T]:
        """Ask each partition the same. Under `partial_lists`, some answers may be missing."""
        answers, error = {}, None
        with together([partition.client.prefix for partition in self.all]):
            for index, partition in enumerate(self._all):
                try:
                    answers[index] = ask(partition)
                except StoreUnavailable as failure:
                    leave_out(failure)
                    error = error or failure
        if error and not answers:
            raise error
        return answers

    def merge(
        self,
        page: Callable[[Partition, int, T | None], list[T]],
        limit: int,
        key: Callable[[T], Any],
        reverse: bool = False,
    ) -> list[T]:
        """The first items of all partitions. `page` lists a number of them after a given one."""

        def pages(partition: Partition, items: list[T], size: int) -> Iterator[T]:
            yield from items
            while len(items) == size:
                size = min(4 * size, limit)
                yield from (items := page(partition, size, items[-1]))

        size = min(limit, 2 * limit // self.count + 4)
        firsts = self.ask_all(lambda partition: page(partition, size, None))
        lists = [pages(self._all[index], items, size) for index, items in firsts.items() if items]
        return list(islice(heapq.merge(*lists, key=key, reverse=reverse), limit))

    def recover(self, client: PartitionClient, lock: Locked) -> None:
        """End a prepared transaction as its deciding partition says. It aborts if still open."""
        outcome = self._all[lock.decider].client.run_once(scripts.OUTCOME, lock.transaction)
        client.run_once(scripts.RESOLVE, lock.transaction, outcome)

    def recover_overdue(self) -> None:
        """For the transactions whose locks nobody meets."""
        found = self.ask_all(lambda partition: partition.client.run_script(scripts.PREPARED))
        for index, (now, locks) in found.items():
            for lock in [Locked(text.decode(), float(now)) for text in locks]:
                if lock.is_overdue:
                    with contextlib.suppress(StoreUnavailable):
                        self.recover(self._all[index].client, lock)

"""The few records that must outlast one primary. Each has three copies, and the newest counts.

A read or a write needs two copies. They are not part of a transaction: the last write wins.
"""

import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

from tarry._errors import StoreUnavailable
from tarry._stores.contract import Record, Transaction
from tarry._stores.partial_outage import is_skipping, skipping_outages
from tarry._stores.redis.cluster.layout import COPIES
from tarry._stores.redis.cluster.partitions import Partition, Partitions
from tarry._stores.timeouts import call_timeout, until

T = TypeVar("T")

_MAJORITY = COPIES // 2 + 1
_HEADER = struct.Struct(">d?")  # when it was written, and whether it exists. It sorts by time.
_PAGE = 1000
_RETRY_AFTER = 0.05


class Replicated:
    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions

    def _ask(self, ask: Callable[[Partition], T], enough: int = _MAJORITY) -> list[T]:
        """The caller waits for a failover only if two copies cannot be reached."""
        answers, unasked = [], list(self._partitions.copies)
        deadline = time.monotonic() + call_timeout(unasked[0].timeout)
        while True:
            errors = []
            for copy in unasked[:]:
                try:
                    with skipping_outages(), until(deadline):
                        answers.append(ask(copy))
                    unasked.remove(copy)
                except StoreUnavailable as error:
                    errors.append(error)
                if len(answers) == enough:
                    break
            if len(answers) >= _MAJORITY:
                return answers
            if is_skipping():
                raise errors[0]
            if time.monotonic() + _RETRY_AFTER > deadline:
                raise StoreUnavailable(str(errors[0]))
            time.sleep(_RETRY_AFTER)

    def _newest(self, keys: Collection[str]) -> dict[str, bytes]:
        answers = self._ask(lambda copy: copy.read(keys)) if keys else []
        return {key: raw for key in keys if (raw := max(one.get(key, b"") for one in answers))}

    def read(self, keys: Collection[str]) -> dict[str, bytes]:
        return {key: raw[_HEADER.size :] for key, raw in self._newest(keys).items() if _exists(raw)}

    def scan(self, prefix: str, after: str | None, values: bool) -> list[Record]:
        answers = self._ask(lambda copy: list(_records(copy, prefix, after)))
        by_age = sorted((record for one in answers for record in one), key=lambda r: r.value)
        return [
            Record(
                key, r.value[_HEADER.size :] if values else b"", r.expires, r.size - _HEADER.size
            )
            for key, r in sorted({record.key: record for record in by_age}.items())
            if _exists(r.value)
        ]

    def write(self, writes: Mapping[str, tuple[bytes, float | None] | None], now: float) -> None:
        """None deletes a record. A mark stays in its place, unless every copy has been reached."""
        times = [_HEADER.unpack_from(raw)[0] + 1e-6 for raw in self._newest(writes).values()]
        at = max([now, *times])  # the clock may have stepped back
        stored = {
            key: (_HEADER.pack(at, bool(new)) + (new[0] if new else b""), new[1] if new else None)
            for key, new in writes.items()
        }

        def put(tx: Transaction) -> None:
            for key, (raw, expires) in stored.items():
                if raw > tx.records.get(key, b""):
                    tx.put(key, raw, expires)

        def drop_marks(tx: Transaction) -> None:
            for key in [key for key in marks if tx.records.get(key) == stored[key][0]]:
                tx.delete(key)

        reached = self._ask(lambda copy: copy.transact(put, records=stored), COPIES)
        if len(reached) == COPIES and (marks := [key for key, new in writes.items() if not new]):
            self._ask(lambda copy: copy.transact(drop_marks, records=marks), COPIES)


def _exists(raw: bytes) -> bool:
    return bool(_HEADER.unpack_from(raw)[1])


def _records(copy: Partition, prefix: str, after: str | None) -> Iterator[Record]:
    yield from (page := copy.scan(prefix, _PAGE, after))
    while len(page) == _PAGE:
        yield from (page := copy.scan(prefix, _PAGE, page[-1].key))

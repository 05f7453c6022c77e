"""Finding out whether a store still holds what a reading found, faster than by another reading."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from tarry._copying import contents
from tarry._copying.contents import Item, OnProgress
from tarry._stores.contract import JobRow, Record, State, Store

_encode = msgspec.msgpack.Encoder().encode


def _hash(item: Item) -> int:
    if isinstance(item, Record):
        return hash((item.key, item.value)) if item.expires is None else 0
    state = State.READY if item.state is State.SCHEDULED else item.state  # any poll does that
    return hash(_encode(replace(item, state=state, payload=item.payload * _may_change(item))))


def _may_change(job: JobRow) -> bool:
    """Only a feature replaces a payload, and a feature's job has metadata."""
    return bool(job.metadata)


class Fingerprint:
    """A sum of hashes, so the order of the items does not matter. It is never stored."""

    def __init__(self) -> None:
        self._sum = 0

    def adding(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            self._sum += _hash(item)
            yield item

    def matches(self, store: Store, progress: OnProgress, total: int) -> bool:
        found = done = 0

        def ids_to_read() -> Iterator[str]:
            nonlocal found, done
            for page in contents.listed_jobs(store):
                found += sum([_hash(job) for job in page if not _may_change(job)])
                yield from [job.id for job in page if _may_change(job)]
                done += len(page)
                progress("Checking jobs", done, max(done, total))

        for page in contents.whole_jobs(store, ids_to_read()):
            found += sum(map(_hash, page))
        for count, record in enumerate(contents.read_records(store), 1):
            found += _hash(record)
            progress("Checking records", count, None)
        return found == self._sum

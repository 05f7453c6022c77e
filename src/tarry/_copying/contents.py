"""Reading all that a store holds, in bounded memory: its records by key, then its jobs by id."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, islice, pairwise

import msgspec

from tarry._copying import marks
from tarry._jobs.model import worker_record
from tarry._jobs.state.queues import PAUSED
from tarry._stores.contract import JobFilter, JobRow, Record, State, Store

Item = Record | JobRow
OnProgress = Callable[[str, int, int | None], None]  # the activity, how many are done, and of what

# Every other record is copied, so a new feature needs no code here.
LEFT_BEHIND = (
    "cache/",
    marks.PREFIX,
    # These belong to workers that have stopped.
    worker_record.PREFIX,
    "interrupt/",
    "schedule-release/",
    "alert-handlers/",
)

PAGE_BYTES = 4 << 20
_RECORDS_AT_ONCE = 1000
_JOBS_AT_ONCE = 128  # a job's size is not known before it is read, and may be megabytes
_LAST_CHARACTER = chr(0x10FFFF)


def size_of(item: Item) -> int:
    if isinstance(item, Record):
        return len(item.value)
    return len(item.payload) + len(item.metadata) + len(item.result or b"")


def _next_limit(limit: int, page: list[JobRow]) -> int:
    largest = max(map(size_of, page), default=0)
    return max(min(2 * limit, _JOBS_AT_ONCE, PAGE_BYTES // (largest + 1)), 1)


def read_records(store: Store) -> Iterator[Record]:
    after: str | None = None
    while listed := store.scan("", _RECORDS_AT_ONCE, after, values=False):
        if skipped := next((p for p in LEFT_BEHIND if listed[0].key.startswith(p)), None):
            after = max(skipped + _LAST_CHARACTER, listed[0].key)
            continue
        wanted = next((n for n, r in enumerate(listed) if r.key.startswith(LEFT_BEHIND)), None)
        sizes = [record.size for record in listed[:wanted]]
        while sizes:
            limit = max(sum(total <= PAGE_BYTES for total in accumulate(sizes)), 1)
            del sizes[:limit]
            if not (page := store.scan("", limit, after)):
                return
            yield from filter(_is_copied, page)
            after = page[-1].key


def _is_copied(record: Record) -> bool:
    if record.key.startswith(PAUSED):
        return record.value not in (marks.SOURCE_PAUSE, marks.TARGET_PAUSE)
    return not record.key.startswith(LEFT_BEHIND)


def listed_jobs(store: Store) -> Iterator[list[JobRow]]:
    """Pages of jobs without their payloads, newest first."""
    before, limit = None, 1
    while page := store.find(JobFilter(), limit, before):
        yield page
        before, limit = page[-1].id, _next_limit(limit, page)


def whole_jobs(store: Store, ids: Iterable[str]) -> Iterator[list[JobRow]]:
    """Pages of those that still exist, in the order of `ids`."""
    left, limit = iter(ids), 1
    while some := list(islice(left, limit)):
        found = store.get(some)
        yield (page := [found[job_id] for job_id in some if job_id in found])
        limit = _next_limit(limit, page)


def read_all(
    store: Store, progress: OnProgress, activity: str, on_listed: Callable[[set[str]], None]
) -> Iterator[Item]:
    """`on_listed` gets the jobs' queues, before anything but their ids is read.

    The jobs are listed first. So each comes after the records that were stored with it.

    A store lists the newest job first. But it serves equally due jobs in the order of their
    insertion, so the oldest must be written first. Hence the ids wait in a temporary file.
    """
    with tempfile.TemporaryFile() as ids:
        ends, queues, total = [0], set[str](), 0
        for page in listed_jobs(store):
            ends.append(ends[-1] + ids.write(msgspec.msgpack.encode([job.id for job in page])))
            queues.update([job.queue for job in page])
            total += len(page)
            progress("Listing jobs", total, None)
        on_listed(queues)

        for done, record in enumerate(read_records(store), 1):
            yield record
            progress(f"{activity} records", done, None)

        def oldest_first() -> Iterator[str]:
            for end, start in pairwise(reversed(ends)):
                ids.seek(start)
                yield from reversed(msgspec.msgpack.decode(ids.read(end - start), type=list[str]))

        done = 0
        for page in whole_jobs(store, oldest_first()):
            yield from page
            progress(f"{activity} jobs", done := done + len(page), total)


class Tally(msgspec.Struct):
    """How much a store holds."""

    jobs: dict[str, dict[State, int]] = {}  # by queue
    records: int = 0  # without those that expire, which may do so between two counts

    @classmethod
    def of(cls, store: Store) -> "Tally":
        return cls(store.count(), sum(record.expires is None for record in read_records(store)))

    def counting(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if isinstance(item, JobRow):
                states = self.jobs.setdefault(item.queue, {})
                states[item.state] = states.get(item.state, 0) + 1
            elif item.expires is None:
                self.records += 1
            yield item

    def by_state(self) -> Counter[State]:
        return sum(map(Counter, self.jobs.values()), Counter[State]())

    def has_jobs(self, counts: dict[str, dict[State, int]]) -> bool:
        """Whether its jobs have these counts. A scheduled job may have become ready."""
        return _with_scheduled_as_ready(self.jobs) == _with_scheduled_as_ready(counts)


def _with_scheduled_as_ready(counts: dict[str, dict[State, int]]) -> Counter[tuple[str, State]]:
    merged: Counter[tuple[str, State]] = Counter()
    for queue, states in counts.items():
        for state, count in states.items():
            merged[queue, State.READY if state is State.SCHEDULED else state] += count
    return merged

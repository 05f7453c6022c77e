"""Reading long listings from a store a page at a time."""

from collections.abc import Iterator

from tarry._stores.contract import JobFilter, JobRow, Record, Store


def job_pages(store: Store, where: JobFilter, size: int = 100) -> Iterator[list[JobRow]]:
    """Matching jobs without their payloads, newest first."""
    page = store.find(where, size)
    yield page
    while len(page) == size:
        page = store.find(where, size, page[-1].id)
        yield page


def record_pages(
    store: Store, prefix: str, size: int = 500, *, values: bool = True
) -> Iterator[list[Record]]:
    page = store.scan(prefix, size, values=values)
    yield page
    while len(page) == size:
        page = store.scan(prefix, size, page[-1].key, values=values)
        yield page


def records(store: Store, prefix: str, *, values: bool = True) -> Iterator[Record]:
    for page in record_pages(store, prefix, values=values):
        yield from page

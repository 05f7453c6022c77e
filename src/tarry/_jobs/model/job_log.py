"""The lines that a job has logged, in the form that is stored."""

import msgspec

MAX_LOG_BYTES = 256 << 10  # of one job; its oldest lines are dropped
CHUNK_BYTES = 16 << 10

Entry = tuple[float, str, str]  # the time on the worker's clock, the level and the message


class LogChunk(msgspec.Struct, array_like=True, gc=False):
    """Lines of one run that are sent and encrypted together."""

    number: int  # from 0 in each run
    attempt: int
    data: bytes  # a list of entries, encrypted if the app has keys
    clock_offset: float = 0.0  # the store's clock minus the worker's


class StoredLog(msgspec.Struct, omit_defaults=True):
    """The newest chunks are in the job's metadata. So a short log needs no record and no hook."""

    tail: list[LogChunk] = []
    page_sizes: list[int] = []  # of the records that hold the older chunks
    first_page: int = 0
    latest: tuple[str, int] | None = None  # the run's token and the number of the last chunk
    is_cut: bool = False


def size_of(chunks: list[LogChunk]) -> int:
    return sum(len(chunk.data) for chunk in chunks)

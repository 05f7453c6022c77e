"""Which jobs refer to which stored files, so that a file is deleted with its last job."""

from collections.abc import Iterable

import msgspec

from tarry._codec import FILE_KEY, file_ids
from tarry._errors import FileGone
from tarry._jobs.change import Change, Entry
from tarry._jobs.feature import Feature
from tarry._jobs.timers import set_timer

TIMER = "file"
MARKER = FILE_KEY  # JSON without these bytes holds no File


class FileRecord(msgspec.Struct, omit_defaults=True):
    jobs: int = 0  # how many refer to the file
    external: bool = False  # its bytes are at the app's files= URL
    encrypted: bool = msgspec.field(name="sealed", default=False)


def record_key(file_id: str) -> str:
    return f"file/{file_id}"


def gone(file_id: str) -> FileGone:
    return FileGone(f"file {file_id} has been deleted, because no job referred to it")


def mentioned(encoded: bytes) -> list[str]:
    """Return the ids of the files in JSON that the codec wrote.

    Pass JSON from another program through `Signature.normalize` first.
    """
    return file_ids(encoded)


def attach(change: Change, job: Entry, ids: Iterable[str], *, new: bool = False) -> None:
    """Count the job as referring to these files. A `new` job already lists them."""
    fresh = [file_id for file_id in ids if new or file_id not in job.notes.files]
    found = {file_id: change.load(record_key(file_id), FileRecord) for file_id in fresh}
    for file_id, stored in found.items():
        if stored is None:
            raise gone(file_id)
    for file_id, stored in found.items():
        assert stored is not None
        stored.jobs += 1
        change.store(record_key(file_id), stored)
    if not new:
        job.notes.files += fresh


class FileReferences(Feature):
    def pruning(self, change: Change, job: Entry) -> None:
        for file_id in job.notes.files:
            if stored := change.load(record_key(file_id), FileRecord):
                stored.jobs -= 1
                change.store(record_key(file_id), stored)
                if not stored.jobs:
                    set_timer(change, TIMER, file_id)

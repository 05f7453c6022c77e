"""Which jobs refer to which stored files, so that a file is deleted with its last job."""

from collections.abc import Iterable

import msgspec

from tarry._codec import FILE_KEY, file_ids
from tarry._errors import FileGone
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.timers import set_timer
from tarry._jobs.state.transaction import JobTransaction, LoadedJob

TIMER = "file"
MARKER = FILE_KEY  # JSON without these bytes holds no File


class FileMetadata(FeatureMetadata):
    ids: list[str] = msgspec.field(name="files", default_factory=list)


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


def attach(tx: JobTransaction, job: LoadedJob, ids: Iterable[str]) -> None:
    """Count a stored job as referring to these files too."""
    own = job.metadata.of(FileMetadata)
    new = [file_id for file_id in ids if file_id not in own.ids]
    _count_references(tx, new)
    own.ids += new


def detach_others(tx: JobTransaction, job: LoadedJob, kept: list[str]) -> None:
    """Count the job as referring only to those of its files that are in `kept`."""
    own = job.metadata.of(FileMetadata)
    for file_id in own.ids:
        if file_id not in kept and (stored := tx.load_record(record_key(file_id), FileRecord)):
            stored.jobs -= 1
            tx.save_record(record_key(file_id), stored)
            if not stored.jobs:
                set_timer(tx, TIMER, file_id)
    own.ids = [file_id for file_id in own.ids if file_id in kept]


def _count_references(tx: JobTransaction, ids: list[str]) -> None:
    found = {file_id: tx.load_record(record_key(file_id), FileRecord) for file_id in ids}
    for file_id, stored in found.items():
        if stored is None:
            raise gone(file_id)
    for file_id, stored in found.items():
        assert stored is not None
        stored.jobs += 1
        tx.save_record(record_key(file_id), stored)


class FileReferences(JobFeature):
    batched_fields = frozenset({"files"})

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        if MARKER in args:
            metadata.of(FileMetadata).ids = mentioned(args)

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        at_enqueue = phase in (Phase.ENQUEUE, Phase.ENQUEUE_IN_USER_TRANSACTION)
        return list(map(record_key, metadata.of(FileMetadata).ids)) if at_enqueue else []

    def on_enqueue(self, tx: JobTransaction, job: LoadedJob, task: Definition | None) -> None:
        _count_references(tx, job.metadata.of(FileMetadata).ids)

    def on_delete(self, tx: JobTransaction, job: LoadedJob) -> None:
        detach_others(tx, job, [])

"""What Celery changes in the store: results, chords and new jobs.

A task's last writes are stored with its job's outcome, and the others by transactions of their
own. Both ways use `apply`.
"""

import zlib

import msgspec

from tarry._core.ids import new_id
from tarry._jobs.features import keys
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import NewJob
from tarry.contrib.celery._message import URGENT, TaskMessage

JOIN_TASK = "celery.join_chord"
RESULTS = "celery/result/"
# A notification on this channel is a number in hex, with the `bit_of` each result that changed.
RESULTS_CHANNEL = "celery.results"
SUCCEEDED, OTHER = b"S", b"-"  # the first byte of a result's record

_BITS = 960
_CHORDS = "celery/chord/"
_PARTS_KEPT = 30 * 86400.0  # only a chord that never ends leaves any
_ENDED_CHORD_KEPT = 3600.0


def bit_of(key: str) -> int:
    return 1 << zlib.crc32(key.encode()) % _BITS


def chord_key(group: str) -> str:
    return _CHORDS + group


def parts_prefix(group: str) -> str:
    return f"celery/part/{group}/"


class ResultWrite(msgspec.Struct, array_like=True, gc=False):
    key: str
    value: bytes
    ttl: float | None
    guarded: bool  # the task may have succeeded before, and Celery never replaces a success


class ChordPart(msgspec.Struct, array_like=True):
    """One member of a chord's header has ended."""

    group: str
    key: str
    value: bytes
    ttl: float | None
    callback: TaskMessage | None  # for the join job: the signature, under the member's headers
    queue: str  # of the join job


class ChordCount(msgspec.Struct, omit_defaults=True):
    size: int | None = None  # known just before the last member is sent
    added: int = 0  # by `add_to_chord`
    done: int = 0
    complete: bool = False
    joined: bool = False


class Writes(msgspec.Struct, array_like=True):
    results: list[ResultWrite] = []
    parts: list[ChordPart] = []
    jobs: list[NewJob] = []
    joined: tuple[str, list[str]] | None = None  # a chord's group, and the keys of its parts
    next_attempt: NewJob | None = None  # the message with which the running job is retried

    def is_empty(self) -> bool:
        return not (self.results or self.parts or self.jobs or self.joined or self.next_attempt)

    def records_read(self) -> list[str]:
        read = [write.key for write in self.results if write.guarded]
        read += [key for part in self.parts for key in (part.key, chord_key(part.group))]
        return read + [key_record(job) for job in self.jobs]


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Writes).decode


def key_record(job: NewJob) -> str:
    return keys.record_key(JobMetadata.load(job.metadata).key or "")


def commit(engine: Engine, writes: Writes) -> list[str]:
    """`apply`, in a transaction of its own."""
    return engine.transact(lambda tx: apply(engine, tx, writes), records=writes.records_read())


def apply(engine: Engine, tx: JobTransaction, writes: Writes) -> list[str]:
    """Return the groups of the chords that are now complete."""
    for write in writes.results:
        if not (write.guarded and (tx.record(write.key) or b"").startswith(SUCCEEDED)):
            tx.put(write.key, write.value, tx.now + write.ttl if write.ttl else None)
            changed = int(tx.messages.get(RESULTS_CHANNEL, "0"), 16) | bit_of(write.key)
            tx.messages[RESULTS_CHANNEL] = f"{changed:x}"
    for job in writes.jobs:
        add_job(tx, job)
    if writes.joined:
        group, part_keys = writes.joined
        ended = ChordCount(complete=True, joined=True)
        tx.put(chord_key(group), msgspec.json.encode(ended), tx.now + _ENDED_CHORD_KEPT)
        for key in part_keys:
            tx.delete(key)
    return [part.group for part in writes.parts if _add_part(engine, tx, part)]


def add_job(tx: JobTransaction, new: NewJob) -> None:
    """The first job with a task id has it as its key. Celery also runs later ones with that id.

    No feature but the key needs to see a new job, so this saves the time of their hooks.
    """
    row, record, holder = new.row(tx.now), key_record(new), keys.holder(new.id, new.task)
    if tx.record(record) not in (None, holder):
        metadata = JobMetadata.load(new.metadata)
        metadata.key = f"{metadata.key}#{new.id[-12:]}"
        row.metadata, record = metadata.dump(), keys.record_key(metadata.key)
    if tx.record(record) is None:  # otherwise the job was stored, but the reply was lost
        row.needs_hooks = True
        tx.put(record, holder)
        tx.add_row(row)


def _add_part(engine: Engine, tx: JobTransaction, part: ChordPart) -> bool:
    key = chord_key(part.group)
    count = tx.load_record(key, ChordCount) or ChordCount()
    if tx.record(part.key) is not None or count.complete:
        return False
    tx.put(part.key, part.value, tx.now + max(part.ttl or 0, _PARTS_KEPT))
    count.done += 1
    count.complete = count.size is not None and count.done >= count.size + count.added
    tx.save_record(key, count, tx.now + part.ttl if part.ttl else None)
    if count.complete and part.callback:
        payload = part.callback.pack(engine.core, {"group": part.group})
        join = NewJob(new_id(), JOIN_TASK, part.queue, URGENT, payload, min_format=2)
        tx.add(LoadedJob(join.row(tx.now)))
    return count.complete

"""A job's mailbox. Each signal is a record, and the job's metadata counts them by name.

Sending and taking both change the job. So neither can pass a suspension or a cancel unseen.
"""

from collections.abc import Sequence

import msgspec

from tarry._core.paging import key_pages
from tarry._errors import InvalidState, TooLarge
from tarry._jobs.features import file_refs
from tarry._jobs.features.workflows import log
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.timers import set_timer
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL

MAX_PENDING = 10_000
MAX_NAMES = 1000
IDS_TIMER = "signal ids"
_IDS_KEPT_FOR = 30 * 86400  # or an endless job would collect them for ever


class Signal(msgspec.Struct):
    order: int  # among the job's signals of all names
    at: float
    value: bytes  # as it is stored


def _key(job_id: str, name: str, number: int) -> str:
    return f"signal/{job_id}/{number}/{name}"


def id_key(job_id: str, signal_id: str = "") -> str:
    return f"signal/{job_id}/id/{signal_id}"


def oldest_keys(job_id: str, own: WorkflowMetadata, names: Sequence[str]) -> dict[str, str]:
    """For each of the names that has a signal, the record of its oldest."""
    return {name: _key(job_id, name, own.mailbox[name][0]) for name in names if name in own.mailbox}


def put(
    tx: JobTransaction,
    job: LoadedJob,
    name: str,
    value: bytes,
    files: list[str],
    signal_id: str | None,
) -> bool:
    """Add a signal. Return False if the job has had one with this id."""
    job_id = job.row.id
    if signal_id is not None and tx.record(id_key(job_id, signal_id)) is not None:
        return False
    if job.row.state in FINAL:
        raise InvalidState(f"job {job_id} has ended as {job.row.state}, so it takes no signal")
    own = log.mark(tx, job)
    oldest, number = own.mailbox.get(name, (0, 0))
    own.mailbox[name] = oldest, number + 1
    if len(own.mailbox) > MAX_NAMES or pending(own) > MAX_PENDING:
        raise TooLarge(
            f"job {job_id} can keep at most {MAX_PENDING:,} signals that it has not received, "
            f"with at most {MAX_NAMES:,} names"
        )
    file_refs.attach(tx, job, files)
    tx.save_record(_key(job_id, name, number), Signal(own.signals_sent, tx.now, value))
    own.signals_sent += 1
    if signal_id is not None:
        own.has_signal_ids = True
        tx.put(id_key(job_id, signal_id), b"", tx.now + _IDS_KEPT_FOR)
    return True


def pending(own: WorkflowMetadata) -> int:
    return sum(number - oldest for oldest, number in own.mailbox.values())


def take(
    tx: JobTransaction, job: LoadedJob, names: Sequence[str], until: float | None
) -> tuple[str, bytes] | None:
    """Remove the oldest signal with one of these names, unless it came after `until`."""
    own = job.metadata.of(WorkflowMetadata)
    keys = oldest_keys(job.row.id, own, names)
    found = [(name, s) for name, key in keys.items() if (s := tx.load_record(key, Signal))]
    if not found:
        return None
    name, signal = min(found, key=lambda pair: pair[1].order)
    if until is not None and signal.at > until:
        return None
    tx.save_record(keys[name], None)
    oldest, number = own.mailbox.pop(name)
    if oldest + 1 < number:
        own.mailbox[name] = oldest + 1, number
    return name, signal.value


def drop_pending(tx: JobTransaction, job: LoadedJob) -> None:
    own = job.metadata.of(WorkflowMetadata)
    for name, numbers in own.mailbox.items():
        for number in range(*numbers):
            tx.delete(_key(job.row.id, name, number))
    own.mailbox = {}


def delete_all(tx: JobTransaction, job: LoadedJob) -> None:
    drop_pending(tx, job)
    if job.metadata.of(WorkflowMetadata).has_signal_ids:
        set_timer(tx, IDS_TIMER, job.row.id)


def delete_ids(engine: Engine, job_ids: list[str]) -> None:
    store = engine.core.store
    for keys in filter(None, key_pages(store, map(id_key, job_ids))):
        store.transact(lambda tx, keys=keys: tx.deletes.update(keys))  # type: ignore[misc]

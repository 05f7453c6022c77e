"""`@app.bulk`: items wait in the store until a group of them is full, or has waited long enough.

The items of one group key share a wait queue, and a record that counts them. When a group is due,
the first item is made ready. The worker that admits it, the *leader*, then claims the others.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from tarry._core.paging import records
from tarry._errors import InvalidArgument, TarryError
from tarry._jobs.model import payload
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.key_paths import KeyPath, digest_of
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state import lifecycle, queues
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.maintenance import WorkerInfo
from tarry._jobs.state.timers import set_timer, timer_key
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, Claimed, Finishing, JobRow, State
from tarry._stores.partial_outage import partial_lists

PREFIX = "group/"
OPTION = "_bulk"  # `App.bulk` passes its own options under this name
_TIMER = "group"
_LEADER_PATIENCE = 5.0  # after this long without news of a leader, another item is made ready
_GATHER_PATIENCE = 2.0
_REFUSED = {
    "ordered": "its items run together",
    "fair": "a group takes one turn for many keys. Use per= to keep keys in separate groups",
}


class BulkOptions(NamedTuple):
    size: int
    wait: float
    per: str | None


class _TaskGroups(NamedTuple):
    size: int
    wait: float
    path: KeyPath | None


class Gathering(msgspec.Struct, omit_defaults=True):
    """The items that wait under one group key."""

    size: int
    wait: float
    queue: str
    waiting: int = 0
    oldest: float = math.inf  # since when the first of them has waited
    leader_until: float = 0  # an item has been made ready to lead
    gathering_until: float = 0  # a leader has been admitted, and is about to claim the others
    timer: float = 0
    # The item that has been admitted to lead, until it has claimed the others.
    leader: str = ""
    is_limited: bool = False  # a limit has blocked that item, and a second one would only wait too


def _key(metadata: JobMetadata) -> str:
    return f"{PREFIX}{metadata.group}/{metadata.group_size or ''}"


def _save(tx: JobTransaction, key: str, group: Gathering) -> None:
    tx.save_record(key, group)
    tx.settle_later(key, lambda: _settle(tx, key, group))


def _settle(tx: JobTransaction, key: str, group: Gathering) -> None:
    """Make a leader ready if a group is due, set the next timer, and store the record."""
    now = tx.now
    group.oldest = min(group.oldest, now)  # the clock may have stepped back
    if leader := tx.job_if_read(group.leader):
        group.is_limited |= leader.row.state is State.WAITING
    if group.is_limited:
        return
    busy_until = max(group.leader_until, group.gathering_until)
    busy_until = busy_until if busy_until <= now + _LEADER_PATIENCE else 0
    due_at = now if group.waiting >= group.size else group.oldest + group.wait
    if group.waiting > 0 and max(due_at, busy_until) <= now + 1e-5:
        tx.unblock(key, 1)
        group.waiting -= 1
        group.leader_until = busy_until = now + _LEADER_PATIENCE
    at = max(due_at, busy_until)
    if group.waiting <= 0:
        tx.save_record(key, None)
    elif not now < group.timer <= at:
        group.timer = at
        set_timer(tx, _TIMER, key, at)


def _forget_leader(group: Gathering, job_id: str) -> None:
    if group.leader == job_id:
        group.leader, group.is_limited, group.gathering_until = "", False, 0


def _wait(tx: JobTransaction, job: LoadedJob, key: str, group: Gathering) -> None:
    group.waiting, group.oldest = group.waiting + 1, min(group.oldest, job.row.queued_at)
    lifecycle.move(tx, job, State.WAITING, key)


def gather(engine: Engine, leader: Claimed, token: str) -> None:
    """Claim the rest of an admitted leader's group, and set its `members`."""
    metadata, task = JobMetadata.load(leader.metadata), engine.tasks[leader.task]
    key, size = _key(metadata), _size(task, metadata)

    def decide(tx: JobTransaction) -> list[JobRow]:
        members, rest = tx.raw.waiters[: size - 1], tx.raw.waiters[size - 1 :]
        if group := tx.load_record(key, Gathering):
            has_more = rest or left_out  # items may be in a part of the store that is down
            group.waiting = max(group.waiting - len(members), len(rest)) if has_more else 0
            group.oldest = rest[0].queued_at if rest else tx.now
            group.gathering_until = 0
            _forget_leader(group, leader.id)
            _save(tx, key, group)
        expiring = {data for data in {row.metadata for row in members} if b'"expires_' in data}
        return [row for row in members if _claim(engine, tx, row, token, row.metadata in expiring)]

    finishing = Finishing([], waiters={key: size})
    with partial_lists() as left_out:
        rows = engine.transact(decide, records=[key], skip_locked=True, finishing=finishing)
    leader.members = [
        msgspec.structs.replace(leader),
        *(Claimed(r.id, r.task, r.attempt, r.payload, r.metadata, r.queue) for r in rows),
    ]
    _take_most_attempts(leader, task, metadata)


def _take_most_attempts(leader: Claimed, task: Definition, metadata: JobMetadata) -> None:
    """So that the group's failure is retried if any item has an attempt left."""
    kinds = {(member.attempt, member.metadata) for member in leader.members}
    tries = [(at, JobMetadata.load(data).attempts or task.policy.attempts) for at, data in kinds]
    leader.attempt, attempts = max(tries, key=lambda one: one[1] - one[0])
    if attempts != (metadata.attempts or task.policy.attempts):
        metadata.attempts = attempts
        leader.metadata = metadata.dump()


def _claim(engine: Engine, tx: JobTransaction, row: JobRow, token: str, expires: bool) -> bool:
    """Without the hooks, because the leader's admission stands for the group."""
    if expires and (job := tx.job(row.id)) and (lifecycle.expiry(job) or math.inf) <= tx.now:
        lifecycle.move(tx, job, State.READY)  # it is no longer counted
        lifecycle.cancel(engine, tx, job, "it expired")
        return False
    row.state, row.wait_queue, row.token, row.started_at = State.RUNNING, None, token, tx.now
    row.attempt += 1
    tx.raw.save(row)
    return True


def _size(task: Definition, metadata: JobMetadata) -> int:
    own = task.settings(_TaskGroups)
    return min(metadata.group_size or math.inf, own.size if own else 1)  # type: ignore[return-value]


class BulkGroups(JobFeature):
    options = frozenset({OPTION})
    wait_reasons: Mapping[str, str] = {"group": "its group to fill"}
    checked_records: Mapping[str, int] = {PREFIX: 200}

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        engine.timers.handlers[_TIMER] = self._on_timer

    def configure(self, task: Definition, options: Mapping[str, Any]) -> None:
        if (bulk := options.get(OPTION)) is None:
            return
        for option, reason in _REFUSED.items():
            if options.get(option) is not None:
                raise InvalidArgument(f"a bulk task cannot be {option}, because {reason}")
        if (
            options.get("on_crash") == "fail"
            or getattr(options.get("unique"), "until", "") == "started"
        ):
            raise InvalidArgument(
                "a bulk task does not store the start of each item, so it takes neither "
                "on_crash='fail' nor until='started'"
            )
        if (debounce := options.get("debounce")) and not getattr(debounce, "per", None):
            raise InvalidArgument(
                "debounce would keep only the last item of a bulk task. To drop equal items, name "
                "the list parameter in tarry.Debounce(per=)"
            )
        for limit in (options.get("concurrency"), options.get("rate")):
            if getattr(limit, "per", None) not in (None, bulk.per):
                raise InvalidArgument(
                    "a bulk task's limit counts groups, so its per= must be the task's"
                )
        path = (
            None if bulk.per is None else KeyPath.declare(self._engine.core, task, bulk.per, "per=")
        )
        self._engine.timers.shortest = min(self._engine.timers.shortest, bulk.wait or math.inf)
        task.add_settings(_TaskGroups(bulk.size, bulk.wait, path))
        task.has_metadata = task.checked_at_admission = task.wrapped = True

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        if task and (own := task.settings(_TaskGroups)):
            core = self._engine.core
            key = own.path and own.path.of_call(core, task, args, settings).text
            context = core.carried.capture() if core.carried.variables else None
            metadata.group = self._group(task, settings.queue, key, context)

    def _group(
        self, task: Definition, queue: str, key: object, context: Mapping[str, msgspec.Raw] | None
    ) -> str:
        """A group runs with one item's carried values, so all its items must have the same."""
        variables = self._engine.core.carried.variables
        keyed = [
            (n, bytes(v))
            for n, v in (context or {}).items()
            if n in variables and variables[n].keyed
        ]
        return digest_of(task.name, queue, key, sorted(keyed))

    def min_format(self, task: Definition, metadata: JobMetadata) -> int:
        return 2 if metadata.group else 1

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        return [_key(metadata)] if metadata.group and phase in (Phase.ENQUEUE, Phase.ADMIT) else []

    def _load(
        self, tx: JobTransaction, job: LoadedJob, task: Definition, own: _TaskGroups
    ) -> Gathering:
        group = tx.load_record(_key(job.metadata), Gathering) or Gathering(1, 0, job.row.queue)
        # Items that were in a crash have waited once, and in a test nothing else will come.
        at_once = job.metadata.group_size or self._engine.inline
        group.size, group.wait = _size(task, job.metadata), 0 if at_once else own.wait
        _save(tx, _key(job.metadata), group)
        return group

    def on_enqueue(self, tx: JobTransaction, job: LoadedJob, task: Definition | None) -> None:
        """Any item that is not made to wait here does so at its admission."""
        own = task.settings(_TaskGroups) if task and job.metadata.group else None
        if task and own and own.path and own.path.source == "owner":
            self._adopt(tx, job, task, own)  # it may have inherited its owner
        if task and own and job.row.state is State.READY and not tx.in_user_transaction:
            _wait(tx, job, _key(job.metadata), self._load(tx, job, task, own))

    def admit(self, tx: JobTransaction, job: LoadedJob, task: Definition) -> bool:
        if (own := task.settings(_TaskGroups)) is None:
            return self._leave_group(tx, job)
        metadata = job.metadata
        if metadata.group is None:
            self._adopt(tx, job, task, own)
        if metadata.lease_expirations > 1:  # it may be what kills workers
            metadata.group_size = 1
            tx.save(job)
        group = self._load(tx, job, task, own)
        group.leader_until = 0
        oldest = min(group.oldest, job.row.queued_at)
        is_due = group.waiting + 1 >= group.size or oldest + group.wait <= tx.now + 1e-5
        is_gathering = tx.now < group.gathering_until <= tx.now + _GATHER_PATIENCE
        # A leader that a limit has blocked has room kept for it, so it must not wait here again.
        was_leader = metadata.blocked_by or group.leader == job.row.id
        if (is_due and not (is_gathering or group.is_limited)) or was_leader or group.size == 1:
            if group.leader == job.row.id or not group.is_limited:
                group.leader, group.is_limited = job.row.id, False
            group.gathering_until = tx.now + _GATHER_PATIENCE
            return True
        lifecycle.put_back(tx, job)
        _wait(tx, job, _key(metadata), group)
        return False

    def _leave_group(self, tx: JobTransaction, job: LoadedJob) -> bool:
        """The task has stopped being a bulk task, so let its other items go too."""
        if job.metadata.group and (group := tx.load_record(_key(job.metadata), Gathering)):
            group.leader_until, group.wait = 0, 0
            _forget_leader(group, group.leader)
            _save(tx, _key(job.metadata), group)
        return True

    def _adopt(
        self, tx: JobTransaction, job: LoadedJob, task: Definition, own: _TaskGroups
    ) -> None:
        """Find its group from the stored call, as for an item that was sent by name."""
        core, row = self._engine.core, job.row
        try:
            call = payload.unpack(core, tx.payload(job))
            key = own.path and own.path.of_payload(core, task, call, row.owner).text
            job.metadata.group = self._group(task, row.queue, key, call.context)
        except TarryError:
            job.metadata.group = digest_of(row.id)  # alone, since its group is not known
        row.min_format = max(row.min_format, 2)
        tx.save(job)

    def on_release(self, tx: JobTransaction, job: LoadedJob) -> None:
        key = job.row.wait_queue or ""
        if key.startswith(PREFIX) and (group := tx.load_record(key, Gathering)):
            group.waiting -= 1
            _save(tx, key, group)
        elif job.metadata.group and job.metadata.blocked_by:
            key = _key(job.metadata)
            if group := tx.load_record(key, Gathering):
                _forget_leader(group, job.row.id)
                _save(tx, key, group)

    def _on_timer(self, keys: list[str]) -> None:
        def decide(tx: JobTransaction, some: Sequence[str]) -> None:
            for key in some:
                if group := tx.load_record(key, Gathering):
                    group.timer = 0 if group.timer <= tx.now + 1e-5 else group.timer
                    _save(tx, key, group)

        self._engine.transact_all(keys, decide, records=lambda key: [key])

    def repair(self, tx: JobTransaction, job: LoadedJob) -> str | None:
        key = job.row.wait_queue or ""
        if not key.startswith(PREFIX) or tx.record(key) is not None:
            return None
        lifecycle.move(tx, job, State.READY)
        return "waited for a group that did not count it"

    def repair_record(self, tx: JobTransaction, key: str) -> str | None:
        if (group := tx.load_record(key, Gathering)) is None:
            return None
        if group.is_limited:
            leader = tx.job(group.leader)
            if leader and leader.row.state not in FINAL and leader.row.wait_queue != key:
                return None
            _forget_leader(group, gone := group.leader)
            _save(tx, key, group)
            return f"a group of items waited for job {gone}, which no longer leads it"
        is_too_late = group.timer > tx.now + group.wait + _LEADER_PATIENCE  # the clock stepped back
        if tx.record(timer_key(_TIMER, key, group.timer)) is not None and not is_too_late:
            return None
        due, group.timer = group.timer, 0
        _save(tx, key, group)
        return f"a group of items waited for a timer for {due:.0f}, which did not fire"

    def has_drained(self, worker: WorkerInfo) -> bool:
        """`--burst` waits for the last group, which is seldom full."""
        if not any(task.item for task in self._engine.tasks.values()):
            return True
        store = self._engine.core.store
        found = [_decode(record.value) for record in records(store, PREFIX)]
        waiting = {group.queue for group in found if not group.is_limited}
        return not [q for q in waiting - queues.paused(store) if q in (worker.queues or [q])]


_decode = msgspec.json.Decoder(Gathering).decode

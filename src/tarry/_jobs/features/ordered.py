"""`ordered=`: the jobs of one key run one at a time, in the order in which they were stored.

Each job gets the next position of its key. Until that is the first, it waits in a wait queue that
is named after the position. So a job that ends can unblock the next without knowing its id, and
priorities cannot change the order.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import field

from tarry._core import checks
from tarry._errors import InvalidArgument, InvalidState, TarryError
from tarry._jobs.features import late_keys
from tarry._jobs.model import payload
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.key_paths import KEY_COMES_LATER, Key, KeyPath, digest_of
from tarry._jobs.model.metadata import FeatureMetadata, JobMetadata
from tarry._jobs.state import actions, lifecycle
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Phase
from tarry._jobs.state.lines import FIRST_TURN
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Claimed, JobRow, Line, State

PREFIX = "order/"
BLOCKED = "blocked/"  # for operators: the keys whose first job is not about to run


@dataclass(frozen=True)
class Order:
    """The long form of a task's `ordered=` option. Jobs of one key run one at a time, in order.

    Args:
        per: What the key is: a parameter, an attribute of one, a carried variable, or "owner".
        name: Tasks that give the same name share one order. The default is the task's own.
        on_failure: What happens when a job fails for the last time. With "continue" the next
            job runs. With "hold" it waits until the failed job is replayed or skipped.

    Raises:
        InvalidArgument: `on_failure` is neither of these.

    Example:
        @app.task(ordered=tarry.Order("customer", name="events", on_failure="hold"))
        def apply_event(customer: int, event: str) -> None: ...
    """

    per: str
    _: KW_ONLY
    name: str | None = None
    on_failure: Literal["continue", "hold"] = "continue"

    def __post_init__(self) -> None:
        if self.name is not None:
            checks.name(self.name, "an order's name")
        if self.on_failure not in ("continue", "hold"):
            raise InvalidArgument(
                f"on_failure must be 'continue' or 'hold', got {self.on_failure!r}"
            )


class _TaskOrder(NamedTuple):
    path: KeyPath
    name: str
    holds: bool


class OrderMetadata(FeatureMetadata):
    key: str | None = field(name="order", default=None)
    title: tuple[str, str] | None = field(name="order_title", default=None)  # name and label
    holds: bool = field(name="order_holds", default=False)  # if it fails
    position: int = field(name="order_position", default=0)
    not_before: float | None = field(name="order_delay", default=None)  # it waits, and has a delay
    is_listed: bool = field(name="order_listed", default=False)  # under BLOCKED
    is_holding: bool = field(name="order_holding", default=False)
    # It joined its key while it was claimed or blocked, so its admission checks its position.
    joined_late: bool = field(name="order_late", default=False)
    above: list[str] = field(name="order_above", default_factory=list)  # its ancestors' keys


class Positions(msgspec.Struct, omit_defaults=True):
    """The positions of one key's jobs that have not ended."""

    first: int = 0
    end: int = 0
    gone: list[tuple[int, int]] = []  # sorted ranges between them, of jobs that were cancelled

    def count(self) -> int:
        return self.end - self.first - sum(end - start for start, end in self.gone)

    def remove(self, position: int) -> None:
        if position == self.first and not self.gone:
            self.first += 1
            return
        low = bisect_left(self.gone, position, key=lambda one: one[1])
        joined = [one for one in self.gone[low : low + 2] if one[0] <= position + 1]
        start = min([position, *(one[0] for one in joined)])
        end = max([position + 1, *(one[1] for one in joined)])
        self.gone[low : low + len(joined)] = [(start, end)] if start > self.first else []
        if start <= self.first:
            self.first = end


def _wait_queue(key: str, position: int) -> str:
    return f"{PREFIX}{key}/{position}"


def _load(tx: JobTransaction, key: str) -> Positions:
    return tx.load_record(PREFIX + key, Positions) or Positions()


def _join(tx: JobTransaction, job: LoadedJob, own: OrderMetadata, key: str) -> None:
    positions = _load(tx, key)
    own.position, positions.end = positions.end, positions.end + 1
    tx.save_record(PREFIX + key, positions)
    tx.save(job)


def _leave(tx: JobTransaction, own: OrderMetadata, key: str) -> None:
    positions = _load(tx, key)
    if not positions.first <= own.position < positions.end:
        return
    was_first = own.position == positions.first
    positions.remove(own.position)
    tx.save_record(PREFIX + key, positions if positions.first < positions.end else None)
    if was_first and positions.first < positions.end:
        tx.unblock(_wait_queue(key, positions.first), 1)
    if own.is_listed:
        tx.delete(BLOCKED + key)


def _list_as_blocked(tx: JobTransaction, job: LoadedJob, own: OrderMetadata, key: str) -> None:
    if not own.is_listed:
        own.is_listed = True
        tx.put(BLOCKED + key, job.row.id.encode())


def place(tx: JobTransaction, job: LoadedJob) -> None:
    """Make a changed job wait if it could run and is not the first of its key."""
    row = job.row
    is_stalled = row.state is State.SCHEDULED or (row.wait_queue and not job.metadata.blocked_by)
    if not (row.state is State.READY or is_stalled) or "o" not in job.metadata.keyed:
        return
    own = job.metadata.of(OrderMetadata)
    if own.key is None or (row.wait_queue or "").startswith(PREFIX):
        return
    if own.position > _load(tx, own.key).first:
        if not row.wait_queue:
            _wait(tx, job, own, own.key)
    elif is_stalled:
        _list_as_blocked(tx, job, own, own.key)


def _wait(tx: JobTransaction, job: LoadedJob, own: OrderMetadata, key: str) -> None:
    row, wait_queue = job.row, _wait_queue(key, own.position)
    if row.state is State.SCHEDULED:
        own.not_before, row.due = row.run_at, tx.now
    if job.metadata.fair:
        row.due = FIRST_TURN / 2  # so that it is claimed at once, and then gets its turn
    if own.not_before or job.metadata.fair:
        job.metadata.blocked_by = wait_queue  # so that admission sees it
    lifecycle.move(tx, job, State.WAITING, wait_queue)


def skip(tx: JobTransaction, job: LoadedJob) -> bool:
    """Let the jobs go on that this failed job holds."""
    actions.check_release(job)
    own = job.metadata.of(OrderMetadata)
    if not (own.is_holding and own.key):
        raise InvalidState(f"job {job.row.id} is {job.row.state}, and holds back no ordered jobs")
    _leave(tx, own, own.key)
    own.is_holding = own.is_listed = False
    tx.save(job)
    return True


def held_keys(metadata: JobMetadata) -> list[str]:
    """The keys whose later jobs cannot start before this job has ended."""
    own = metadata.of(OrderMetadata)
    return [*own.above, own.key] if own.key else own.above


def join_earlier_jobs(engine: Engine, claimed: Sequence[Claimed]) -> None:
    """Before the admission of jobs that lack their keys: another worker may hold earlier ones."""
    names = {job.task for job in claimed}
    for task in {engine.tasks.runnable(name) for name in names}:
        if task is None or "o" not in task.keyed:
            continue
        own = [j.id for j in claimed if j.task in task.names and b'"order":' not in j.metadata]
        if earlier := own and late_keys.find(engine, task, before=max(own)):
            last = engine.core.store.get([max(own)], payloads=False).values()
            list(late_keys.adopt(engine, [*earlier, *last]))


class OrderedJobs(late_keys.KeyedFeature):
    options = frozenset({"ordered"})
    wait_reasons: Mapping[str, str] = {"order": "the earlier jobs of its key"}
    checked_records: Mapping[str, int] = {PREFIX: 200}
    batched_fields = frozenset(OrderMetadata.__struct_encode_fields__)

    def configure(self, task: Definition, options: Mapping[str, Any]) -> None:
        if (order := options.get("ordered")) is None:
            return
        if task.policy.via == "broker":
            raise InvalidArgument("a broker can reorder messages, so ordered= needs via='store'")
        if options.get("debounce") is not None:
            raise InvalidArgument(
                "debounce drops calls and delays the rest, so it cannot be ordered"
            )
        order = order if isinstance(order, Order) else Order(order)
        path = KeyPath.declare(self._engine.core, task, order.per, "ordered=")
        name = order.name or (*task.policy.aliases, task.name)[0]  # so that a rename keeps it
        task.add_settings(_TaskOrder(path, name, order.on_failure == "hold"))
        task.add_keyed_option("ordered")

    def describe_call(
        self, task: Definition | None, args: bytes, settings: CallSettings, metadata: JobMetadata
    ) -> None:
        if task and (order := task.settings(_TaskOrder)):
            if order.path.is_known(settings):
                key = order.path.of_call(self._engine.core, task, args, settings)
                self._describe(task, order, key, metadata)
            else:
                metadata.keyed += KEY_COMES_LATER

    def _describe(
        self, task: Definition, order: _TaskOrder, key: Key, metadata: JobMetadata
    ) -> OrderMetadata:
        own = metadata.of(OrderMetadata)
        own.key, own.holds = digest_of(order.name, key.text), order.holds
        own.title = order.name, order.path.label(self._engine.core, task, key)
        metadata.keyed += "o"
        return own

    def min_format(self, task: Definition, metadata: JobMetadata) -> int:
        return 2 if task.settings(_TaskOrder) else 1

    def records_read(self, metadata: JobMetadata, phase: Phase) -> list[str]:
        key = phase is not Phase.ADMIT and "o" in metadata.keyed and metadata.of(OrderMetadata).key
        return [PREFIX + key] if key else []

    def next_wait_queues(self, metadata: JobMetadata) -> list[str]:
        own = metadata.of(OrderMetadata)
        return [_wait_queue(own.key, own.position + 1)] if own.key else []

    def on_enqueue(self, tx: JobTransaction, job: LoadedJob, task: Definition | None) -> None:
        if task and (order := task.settings(_TaskOrder)) and "o" not in job.metadata.keyed:
            self._describe_stored(tx, job, task, order)
        if "o" in job.metadata.keyed and (own := job.metadata.of(OrderMetadata)).key:
            _join(tx, job, own, own.key)
            place(tx, job)  # now, so that no limit keeps room for it

    def admit(self, tx: JobTransaction, job: LoadedJob, task: Definition) -> bool:
        self.adopt(tx, job, task)
        if "o" not in job.metadata.keyed:
            return True
        own = job.metadata.of(OrderMetadata)
        if own.joined_late:
            own.joined_late = False
            tx.save(job)
            if own.position > _load(tx, own.key or "").first:
                lifecycle.put_back(tx, job)
                return False
        if (job.metadata.blocked_by or "").startswith(PREFIX):
            not_before, own.not_before, job.metadata.blocked_by = own.not_before, None, None
            tx.save(job)
            if not_before and not_before > tx.now:
                lifecycle.requeue(self._engine, tx, job, not_before - tx.now)
                return False
        return True

    def adopt(self, tx: JobTransaction, job: LoadedJob, task: Definition) -> None:
        if "o" not in job.metadata.keyed and (order := task.settings(_TaskOrder)):
            # The first release drops our fields when it takes a job back from a lost worker.
            was_first = job.row.min_format > 1 and job.metadata.lease_expirations > 0
            own = self._describe_stored(tx, job, task, order)
            if was_first and (positions := _load(tx, own.key or "")).end:
                own.position = positions.first
                tx.save(job)
                return
            own.joined_late = job.row.state is State.RUNNING or bool(job.metadata.blocked_by)
            _join(tx, job, own, own.key or "")

    def sharing_keys_with(self, task: Definition) -> list[Definition]:
        names = {
            it: own.name for it in self._engine.tasks.values() if (own := it.settings(_TaskOrder))
        }
        return [other for other, name in names.items() if name == names.get(task)]

    def _describe_stored(
        self, tx: JobTransaction, job: LoadedJob, task: Definition, order: _TaskOrder
    ) -> OrderMetadata:
        """The job was sent by name or before the task was ordered, or has inherited its owner."""
        core = self._engine.core
        try:
            call = payload.unpack(core, tx.payload(job))
            key = order.path.of_payload(core, task, call, job.row.owner)
        except TarryError:
            key = Key(None, "null")
        job.row.min_format = max(job.row.min_format, 2)
        return self._describe(task, order, key, job.metadata)

    def on_release(self, tx: JobTransaction, job: LoadedJob) -> None:
        if (job.metadata.blocked_by or "").startswith(PREFIX) and job.metadata.reason:
            job.metadata.blocked_by = job.metadata.of(OrderMetadata).not_before = None

    def on_end(self, tx: JobTransaction, job: LoadedJob) -> None:
        if "o" not in job.metadata.keyed or (own := job.metadata.of(OrderMetadata)).key is None:
            return
        if own.holds and job.row.state is State.FAILED:
            own.is_holding = True
            _list_as_blocked(tx, job, own, own.key)
        else:
            _leave(tx, own, own.key)

    def on_replay(self, tx: JobTransaction, job: LoadedJob, was: JobRow) -> None:
        if "o" not in job.metadata.keyed or (own := job.metadata.of(OrderMetadata)).key is None:
            return
        if not own.is_holding:
            own.is_listed = False
            _join(tx, job, own, own.key)
        own.is_holding = False

    def pinned(self, jobs: Sequence[LoadedJob]) -> set[str]:
        return {job.row.id for job in jobs if job.metadata.of(OrderMetadata).is_holding}

    def repair(self, tx: JobTransaction, job: LoadedJob) -> str | None:
        if not (job.row.wait_queue or "").startswith(PREFIX):
            return None
        own = job.metadata.of(OrderMetadata)
        positions = _load(tx, own.key or "")
        if positions.first < own.position < positions.end:
            return None
        if own.position != positions.first or not positions.end:
            _join(tx, job, own, own.key or "")
        lifecycle.move(tx, job, State.READY)
        return "still waited for an earlier job of its key"

    def repair_record(self, tx: JobTransaction, key: str) -> str | None:
        if (positions := tx.load_record(key, Positions)) is None:
            return None
        wait_queue = _wait_queue(key.removeprefix(PREFIX), positions.first)
        if (front := tx.peek(Line(wait_queue)).front) is None:
            return None
        tx.unblock(wait_queue, 1)
        return f"job {front.id} still waited for an earlier job of its key"

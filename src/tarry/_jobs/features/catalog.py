"""Workers publish facts about their tasks, for the processes that do not have the code."""

from collections.abc import Collection
from functools import partial

import msgspec

from tarry._core.paging import records
from tarry._core.unknown_fields import encode_over
from tarry._jobs.features import limit_rules
from tarry._jobs.features.limit_rules import TaskLimits
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.policy import KEEP_FAILED
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._stores.contract import Transaction

_PREFIX = "task/"
_RENEW_EVERY = 86400.0
_KEPT_FOR = KEEP_FAILED + 2 * _RENEW_EVERY  # for as long as its last jobs
_CHECK_EVERY = 60.0


class TaskFacts(msgspec.Struct, omit_defaults=True):
    name: str  # differs from the record's name for an alias
    queue: str
    # Each hidden parameter, and until when. So a worker with older code does not reveal it.
    hidden: dict[str, float] = {}
    breaker: str | None = None
    limits: list[str] = []

    @classmethod
    def of(cls, task: Definition, now: float = 0.0) -> "TaskFacts":
        policy, rules = task.policy, (task.settings(TaskLimits) or {}).items()
        limits = [limit_rules.name_of(limit_rules.prefix_of(task, *rule)) for rule in rules]
        hidden = dict.fromkeys(policy.hidden, now + _KEPT_FOR)
        return cls(
            task.name, policy.queue, hidden, policy.breaker.name if policy.breaker else None, limits
        )


_decode = msgspec.json.Decoder(TaskFacts).decode


def read(engine: Engine, names: Collection[str]) -> dict[str, TaskFacts]:
    """The facts of the tasks that this app or some worker knows, by the given names."""
    own = {name: TaskFacts.of(task) for name in names if (task := engine.tasks.get(name))}
    keys = [_PREFIX + name for name in names if name not in own]
    stored = engine.core.store.read(keys) if keys else {}
    return {key.removeprefix(_PREFIX): _decode(data) for key, data in stored.items()} | own


def read_all(engine: Engine) -> dict[str, TaskFacts]:
    found = records(engine.core.store, _PREFIX)
    stored = {record.key.removeprefix(_PREFIX): _decode(record.value) for record in found}
    return stored | {name: TaskFacts.of(task) for name, task in engine.tasks.copy().items()}


def _publish(tasks: dict[str, Definition], tx: Transaction) -> None:
    for name, task in tasks.items():
        facts, stored = TaskFacts.of(task, tx.now), tx.records.get(_PREFIX + name)
        if stored:
            earlier = {
                one: until for one, until in _decode(stored).hidden.items() if until > tx.now
            }
            facts.hidden = earlier | facts.hidden
        tx.put(_PREFIX + name, encode_over(stored, facts), tx.now + _KEPT_FOR)


class TaskCatalog(JobFeature):
    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        return [MaintenanceTask("task catalog", _CatalogPublisher(self._engine).step)]


class _CatalogPublisher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._published: dict[str, Definition] = {}
        self._renew_at = 0.0

    def step(self) -> float:
        tasks, now = self._engine.tasks.copy(), self._engine.clock.now()
        if tasks and (tasks != self._published or now >= self._renew_at):
            keys = [_PREFIX + name for name in tasks]
            self._engine.core.store.transact(partial(_publish, tasks), records=keys)
            self._published, self._renew_at = tasks, now + _RENEW_EVERY
        return _CHECK_EVERY

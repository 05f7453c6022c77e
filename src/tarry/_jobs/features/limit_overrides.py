"""The counts of limits that were changed at run time, as one worker knows them."""

from collections.abc import Sequence

from tarry._core.paging import record_pages, records
from tarry._jobs.features import limit_rules
from tarry._jobs.features import limiter as limiters
from tarry._jobs.features.limit_rules import OVERRIDES
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction

CHANNEL = "limits"
_READ_EVERY = 1.0
_TRUSTED_FOR = 1.5


def stored(engine: Engine) -> dict[str, int]:
    found = records(engine.core.store, OVERRIDES)
    return {record.key.removeprefix(OVERRIDES): int(record.value) for record in found}


class Overrides:
    """It keeps a copy. To read them in each admission would lock one record for all keys."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._counts: dict[str, int] = {}
        self._applied: dict[str, int] = {}
        self._read_at = -_TRUSTED_FOR

    def get(self, tx: JobTransaction, name: str) -> int | None:
        if self._engine.clock.now() < self._read_at + _TRUSTED_FOR:
            return self._counts.get(name)
        value = tx.record(OVERRIDES + name)
        return None if value is None else int(value)

    def refresh(self) -> float:
        """Read the counts. Apply each change, or blocked jobs would wait for a job to end."""
        declared = limit_rules.declared(self._engine.tasks)
        if not declared:
            return 10
        began = self._engine.clock.now()
        self._counts, self._read_at = stored(self._engine), began
        for name, (rule, _) in declared.items():
            if self._counts.get(name) != self._applied.get(name):
                self._resize(name, rule.size)
        self._applied = self._counts
        return _READ_EVERY

    def _resize(self, name: str, declared: int) -> None:
        def decide(tx: JobTransaction, keys: Sequence[str]) -> None:
            override = self.get(tx, name)
            for key in [key for key in keys if tx.record(key)]:
                limiter = limiters.load(tx, key)
                limiter.configure(declared, limiter.period, override)
                limiters.save(tx, key, limiter)

        for prefix in limit_rules.prefixes_of(name):
            for page in record_pages(self._engine.core.store, prefix, values=False):
                keys = [record.key for record in page if limit_rules.name_of(record.key) == name]
                self._engine.transact_all(keys, decide, records=lambda key: [key])

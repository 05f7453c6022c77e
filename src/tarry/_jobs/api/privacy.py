"""What operators may see of a job's data. The library's own methods hide nothing."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from tarry._codec import without_mark
from tarry._jobs.features import catalog
from tarry._jobs.model import payload
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.policy import ALL_ARGUMENTS
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import JobRow

Values = dict[str, msgspec.Raw | None]  # None for a hidden one

_decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class VisibleCall(NamedTuple):
    arguments: Values
    carried: Values


class Privacy:
    """For some jobs. A job that was sent by name does not say what to hide, so its task must."""

    def __init__(self, engine: Engine, rows: Iterable[JobRow]) -> None:
        self._engine, self._tasks = engine, catalog.read(engine, {row.task for row in rows})

    def is_unknown(self, row: JobRow) -> bool:
        """Whether all is hidden, because nothing tells what the job's task would hide."""
        return row.task not in self._tasks and not JobMetadata.load(row.metadata).hidden

    def _hidden(self, row: JobRow) -> set[str]:
        task = self._tasks.get(row.task)
        hidden = {*JobMetadata.load(row.metadata).hidden, *(task.hidden if task else ())}
        return hidden if hidden or task else {ALL_ARGUMENTS}

    def hides_values(self, row: JobRow) -> bool:
        """A step, a signal or a log line may repeat an argument. One hidden argument hides all."""
        return bool(self._hidden(row))

    def call(self, row: JobRow) -> VisibleCall:
        stored, hidden = payload.unpack(self._engine.core, row.payload), self._hidden(row)
        shows_some = ALL_ARGUMENTS not in hidden
        return VisibleCall(
            {
                name: value if shows_some and name not in hidden else None
                for name, value in _decode(without_mark(bytes(stored.args))).items()
            },
            {
                name: msgspec.Raw(without_mark(bytes(value)))
                if shows_some and name not in hidden
                else None
                for name, value in (stored.context or {}).items()
            },
        )


def hides_values(engine: Engine, row: JobRow) -> bool:
    return Privacy(engine, [row]).hides_values(row)

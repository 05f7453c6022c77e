"""A job's log as users and operators see it."""

from dataclasses import dataclass, replace
from datetime import datetime

import msgspec

from tarry._core.checks import moment
from tarry._jobs.features import logs
from tarry._jobs.model.job_log import MAX_LOG_BYTES, Entry
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import JobRow

_CUT = f"(Earlier lines were dropped. A job keeps the last {MAX_LOG_BYTES >> 10} KiB of its log.)"

_decode = msgspec.json.Decoder(list[Entry]).decode


@dataclass(frozen=True, slots=True)
class LogLine:
    """One record that a job wrote through `logging`.

    Attributes:
        at: When it was written, on the store's clock.
        level: The name of its level, such as "INFO".
        message: Its text, with the traceback if it has one.
        attempt: The attempt that wrote it.
    """

    at: datetime
    level: str
    message: str
    attempt: int


def lines_of(engine: Engine, row: JobRow) -> list[LogLine]:
    if (log := JobMetadata.load(row.metadata).log) is None:
        return []
    lines, latest = [], 0.0
    for chunk in logs.read(engine.core.store, row.id, log):
        for at, level, message in _decode(engine.core.cipher.open(chunk.data)):
            latest = max(latest, at + chunk.clock_offset)  # the offset is only an estimate
            lines.append(LogLine(moment(latest), level, message, chunk.attempt))
    if log.is_cut and lines:
        lines.insert(0, LogLine(lines[0].at, "WARNING", _CUT, lines[0].attempt))
    return lines


def visible_lines(engine: Engine, row: JobRow, is_hidden: bool) -> list[LogLine]:
    lines = lines_of(engine, row)
    return [replace(line, message="") for line in lines] if is_hidden else lines

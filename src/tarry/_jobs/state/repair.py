"""A regular check of the stored state, so that no job depends on one timer or notification.

Each pass reads a bounded number of waiting jobs and records, without locks, and continues where
the last pass stopped. Something that looks wrong may only be waiting for its follow-up work. So
it is repaired only if it looks wrong in the same way in the next pass.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from tarry._jobs.state.commit import dry_run
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import JobFilter, JobRow, State

log = logging.getLogger("tarry")

INTERVAL = 5.0
_JOBS_PER_PASS = 200
_LOGGED_PER_PASS = 20


class _Subject(NamedTuple):
    """A waiting job's id, or with a `prefix`, the key of a record."""

    key: str
    prefix: str | None = None


class Repairer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._owners = {p: feature for feature in engine.features for p in feature.checked_records}
        self._cursors: dict[str | None, str | None] = {}
        self._findings: dict[_Subject, str] = {}

    def step(self) -> float:
        if self._engine.timers.are_late():  # then much would look wrong that is only late
            return INTERVAL
        subjects, rows, records = self._read_next_pages()
        subjects = list(dict.fromkeys([*self._findings, *subjects]))
        store = self._engine.core.store
        findings = dry_run(store, lambda tx: self._repair(tx, subjects), rows, records)
        confirmed = [s for s, finding in findings.items() if self._findings.get(s) == finding]
        self._findings = findings
        for repaired in self._engine.transact_each(confirmed, self._repair).results:
            report_repairs(self._engine, list(repaired.values()))
        return INTERVAL

    def _read_next_pages(self) -> tuple[list[_Subject], list[JobRow], dict[str, bytes]]:
        store, cursors = self._engine.core.store, self._cursors
        rows = store.find(JobFilter(State.WAITING), _JOBS_PER_PASS, cursors.get(None))
        cursors[None] = rows[-1].id if len(rows) == _JOBS_PER_PASS else None
        subjects = [_Subject(row.id) for row in rows]
        records: dict[str, bytes] = {}
        for prefix, feature in self._owners.items():
            size = feature.checked_records[prefix]
            page = store.scan(prefix, size, cursors.get(prefix))
            cursors[prefix] = page[-1].key if len(page) == size else None
            subjects += [_Subject(record.key, prefix) for record in page]
            records |= {record.key: record.value for record in page}
        return subjects, rows, records

    def _repair(self, tx: JobTransaction, subjects: Sequence[_Subject]) -> dict[_Subject, str]:
        return {s: finding for s in subjects if (finding := self._repair_one(tx, s))}

    def _repair_one(self, tx: JobTransaction, subject: _Subject) -> str | None:
        if subject.prefix:
            return self._owners[subject.prefix].repair_record(tx, subject.key)
        job = tx.job(subject.key)
        if job is None or job.row.state is not State.WAITING or job.needs_newer_release:
            return None
        for feature in self._engine.features:
            if finding := feature.repair(tx, job):
                return f"job {job.row.id} of {job.row.task} {finding}"
        return None


def report_repairs(engine: Engine, findings: Sequence[str]) -> None:
    """Count and log repairs. Each one means that something was lost or changed."""
    engine.repairs += len(findings)
    for finding in findings[:_LOGGED_PER_PASS]:
        log.warning("Repaired: %s", finding)
    if len(findings) > _LOGGED_PER_PASS:
        log.warning("Repaired %d more", len(findings) - _LOGGED_PER_PASS)

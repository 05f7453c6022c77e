"""A store as a month of work in 500 queues would leave it, written directly."""

import random

from tarry._core import ids
from tarry._jobs.features import tags
from tarry._jobs.model import statistics
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.statistics import ALL, TIERS, Summary
from tarry._jobs.state.transaction import LoadedJob
from tarry._stores.contract import JobRow, State

QUEUES, TASKS, CUSTOMERS = 500, 100, 499
MONTH = 28 * 86400
_AT_ONCE = 10_000
_FRAMES = '  File "/srv/shop/billing.py", line 40, in settle\n    bank.charge(invoice)\n' * 20


def _state(number, total):
    """Of the jobs, 89.5% have succeeded, 5% are scheduled, 5% are ready and 0.5% have failed."""
    if number >= 0.9 * total:
        return (State.READY, State.SCHEDULED)[number // QUEUES % 2]
    return State.FAILED if number % 181 == 0 else State.SUCCEEDED


def _job(number, total, now):
    at, queue = now - MONTH * (1 - number / total), number % QUEUES
    state, metadata = _state(number, total), JobMetadata()
    row = JobRow(
        ids.lowest_at(at)[:-12] + f"{number:012x}",
        f"shop.task{queue % TASKS}",
        f"queue{queue}",
        0,
        None,
        at,
        b'{"args":{"number":%d}}' % number,
        state,
        at if state is State.READY else now + MONTH,
    )
    if state in (State.SUCCEEDED, State.FAILED):
        row.attempt, row.token, row.started_at, row.finished_at = 1, "history/1", at, at
        row.result = b"null" if state is State.SUCCEEDED else None
    if state is State.FAILED:
        message = f"HTTP {400 + number % 3} for invoice {number}"
        metadata.errors = [Failure("BankError", message, _FRAMES, n, at) for n in range(15)]
    if number % 21 == 0:
        metadata.tags = [f"customer:{number % CUSTOMERS}", "tagged"]
    return LoadedJob(row, metadata)


def fill_jobs(app, total):
    now = app._core.store.now()

    def add(tx, numbers):
        for job in (_job(number, total, now) for number in numbers):
            if job.metadata.tags or job.metadata.errors:
                tx.add(job)
                tags.index(tx, job)
            else:
                tx.add_row(job.row)

    for first in range(0, total, _AT_ONCE):
        numbers = range(first, min(first + _AT_ONCE, total))
        app._engine.transact(lambda tx, numbers=numbers: add(tx, numbers))


def fill_history(app):
    """Every queue and every task has run in every bucket, with times that vary tenfold."""
    store, chance, done = app._core.store, random.Random(1), Summary(900, 3, 2.5)
    for _ in range(100):
        done.waits.note(chance.uniform(0.01, 0.1), 9)
        done.durations.note(chance.uniform(0.1, 1), 9)
    subjects = [("queue", f"queue{n}") for n in range(QUEUES)]
    subjects += [ALL, *(("task", f"shop.task{n}") for n in range(TASKS))]
    now = store.now()
    statistics.report(store, dict.fromkeys(subjects, done), now)
    for tier in TIERS:
        current = store.scan(f"history/{tier.step}/", 100)

        def copy(tx, tier=tier, current=current):
            for start in statistics.buckets_for(tier.kept_for, now)[1]:
                for record in current:
                    tx.put(f"{record.key[:-12]}{start:012d}", record.value, now + 3600)

        store.transact(copy)
    return sum(record.size for record in store.scan("history/", 10**6, values=False))

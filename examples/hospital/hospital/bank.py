"""Importing the bank's results, and telling the payment runs that wait for them."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

import tarry
from hospital import bank_file
from hospital.bank_file import Result
from hospital.core import WEEK, app, commit_step, current_user, sessions, today
from hospital.models import Payment, baht
from hospital.payments import pay
from hospital.sheets import MAX_REMARKS, Remark
from hospital.spellings import DateOrder

MAX_AHEAD = timedelta(60)  # a bank may confirm a transfer for a later day


@dataclass
class Report:
    imported: int = 0
    corrected: int = 0
    unchanged: int = 0
    problems: list[Remark] = field(default_factory=list)  # with any, nothing was imported
    skipped: list[Remark] = field(default_factory=list)  # rows and columns that hold no result


# One at a time, or else two files could both settle one payment.
@app.task(queue="bank", concurrency=1, keep=WEEK)
def import_results(
    file: tarry.File, date_order: DateOrder | None = None, corrects: bool = False
) -> Report:
    """A bad file gives a report for its uploader. It is no failure, because no retry helps."""
    run = tarry.current()
    report = run.step("import", _import, file, date_order, corrects)
    run.step("signal", _signal_waiting_runs)
    return report


def _import(file: tarry.File, date_order: DateOrder | None, corrects: bool) -> Report:
    with file.open() as stream:
        results, problems, skipped = bank_file.read(stream.read(), date_order)
    report = Report(skipped=skipped[:MAX_REMARKS])
    with sessions(autoflush=False) as db:
        payments = _payments(db, [result.reference for result in results])
        for result in results:
            try:
                _apply(result, payments.get(result.reference), corrects, report)
            except ValueError as error:
                problems.append(Remark(result.sheet, result.line, str(error)))
        if problems:
            return Report(problems=sorted(problems)[:MAX_REMARKS])
        commit_step(db, report)
    return report


def _payments(db: Session, references: list[str]) -> dict[str, Payment]:
    parts = (references[start : start + 500] for start in range(0, len(references), 500))
    queries = (select(Payment).where(Payment.reference.in_(part)) for part in parts)
    return {payment.reference: payment for query in queries for payment in db.scalars(query)}


def _apply(result: Result, payment: Payment | None, corrects: bool, report: Report) -> None:
    # A withdrawn payment is pending, but was sent. Its late result prevents a second payment.
    if payment is None or (payment.status == "pending" and not payment.sent_on):
        raise ValueError(f"no payment {result.reference!r} was sent to the bank")
    name = payment.reference
    if payment.satang != result.satang:
        raise ValueError(f"{name} is for {baht(payment.satang)}, not {baht(result.satang)}")
    if payment.sent_on and result.day < payment.sent_on:
        raise ValueError(f"the date {result.day} is before {name} was sent, on {payment.sent_on}")
    if result.day > today() + MAX_AHEAD:
        raise ValueError(f"the date {result.day} is more than {MAX_AHEAD.days} days ahead")

    same = (payment.status, payment.settled_on) == (result.status, result.day)
    if same and result.note in ("", payment.note):
        report.unchanged += 1
        return
    if not payment.settled_on:
        report.imported += 1
    elif corrects:
        report.corrected += 1
    else:
        known = f"{payment.status} on {payment.settled_on}{', with another note' * same}"
        raise ValueError(f'{name} is already {known}: if this file is right, tick "Correction"')
    payment.status, payment.settled_on, payment.note = result.status, result.day, result.note
    payment.imported_by = current_user.get().id


def _signal_waiting_runs() -> None:
    for status in app.jobs(task=pay.name):
        if not status.ended:
            with suppress(tarry.InvalidState):  # it has ended just now
                app.job(status.id).signal("results")

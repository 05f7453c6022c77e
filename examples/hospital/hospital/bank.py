"""Payments go to the bank as a file, and its result file comes back."""

import io
from dataclasses import dataclass, field

from sqlalchemy import select, update
from sqlalchemy.orm import Session

import tarry
from hospital import bank_file, settings
from hospital.bank_file import DateOrder, Problem, Result
from hospital.core import app, current_user, get_db, today
from hospital.exports import write_csv
from hospital.models import Payment


@app.task(queue="bank", keep=30 * 86400)
def export_payments(db: Session = tarry.Depends(get_db)) -> tarry.File:
    # Payments are marked with the job's id, so a retry writes the same ones, and no other job does.
    job = tarry.current().id
    mine = select(Payment).filter_by(sent_by_job=job).order_by(Payment.reference)
    if not db.scalar(mine.limit(1)):
        db.execute(
            update(Payment).filter_by(status="pending").values(status="sent", sent_by_job=job)
        )
        db.commit()
    output = io.BytesIO()
    rows = ([p.reference, p.payee, p.account, _baht(p.satang)] for p in db.scalars(mine))
    write_csv(output, ["reference", "payee", "account", "amount"], rows)
    return app.files.save(output.getvalue(), name=f"payments-{today()}.csv")


@dataclass
class Report:
    imported: int = 0
    unchanged: int = 0
    problems: list[Problem] = field(default_factory=list)  # with any, nothing was imported


@app.task(queue="bank", concurrency=1)  # otherwise two files could both settle one payment
def import_results(
    file: tarry.File, date_order: DateOrder | None = None, db: Session = tarry.Depends(get_db)
) -> Report:
    """A bad file gives a report for its uploader. It is no failure, because no retry helps."""
    with file.open() as stream:
        results, problems = bank_file.read(stream, date_order)

    payments = _payments(db, [result.reference for result in results])
    changes = []
    for result in results:
        payment = payments.get(result.reference)
        if message := _mismatch(payment, result):
            problems.append(Problem(result.line, message))
        elif payment and payment.status == "sent":
            changes.append((payment, result))
    if problems:
        return Report(problems=sorted(problems)[: bank_file.MAX_PROBLEMS])

    for payment, result in changes:
        payment.status, payment.settled_on, payment.note = result.status, result.day, result.note
        payment.imported_by = current_user.get().id
    report = Report(imported=len(changes), unchanged=len(results) - len(changes))
    if settings.ONE_DATABASE:  # the job ends in the same transaction as its effects
        db.flush()
        tarry.current().complete(connection=db, result=report)
    db.commit()
    return report


def _payments(db: Session, references: list[str]) -> dict[str, Payment]:
    parts = (references[start : start + 500] for start in range(0, len(references), 500))
    queries = (select(Payment).where(Payment.reference.in_(part)) for part in parts)
    return {payment.reference: payment for query in queries for payment in db.scalars(query)}


def _mismatch(payment: Payment | None, result: Result) -> str | None:
    if payment is None or payment.status == "pending":
        return f"no payment {result.reference!r} was sent to the bank"
    if payment.satang != result.satang:
        return f"{payment.reference} is for {_baht(payment.satang)}, not {_baht(result.satang)}"
    settled = (payment.status, payment.settled_on)
    if payment.status != "sent" and settled != (result.status, result.day):
        return f"{payment.reference} was already {payment.status} on {payment.settled_on}"
    return None


def _baht(satang: int) -> str:
    return f"{satang // 100}.{satang % 100:02}"

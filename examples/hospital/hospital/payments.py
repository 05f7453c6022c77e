"""A payment run: make the bank's file, wait days for its results, and undo if they never come."""

import io
from collections import Counter
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from sqlalchemy import func, select, update

import tarry
from hospital import mail
from hospital.core import WEEK, app, commit_step, current_user, now, sessions, today
from hospital.exports import write_csv
from hospital.models import BankFile, Payment, baht
from hospital.settings import ZONE


# Unique only until it starts: later payments need a run of their own while this one waits.
@app.task(queue="bank", unique=tarry.Unique(by=[], until="started"), keep=WEEK)
def pay(wait: timedelta) -> None:
    run = tarry.current()
    file_id = run.step(tarry.Step("make the file", undo=withdraw), _make_file, wait)
    if file_id is None:
        return
    # Not a step, because each resume must look again. The signal only says that there is news.
    while _count(file_id)["sent"]:
        run.receive("results", timeout=_deadline(file_id))  # a timeout fails the job: undo runs
    run.step("report", _report, file_id)


def _make_file(wait: timedelta) -> int | None:
    run = tarry.current()
    with sessions() as db:
        if made := db.scalar(select(BankFile.id).filter_by(step_key=run.idempotency_key)):
            return made  # by a worker that died before it could store the step
        file = BankFile(job_id=run.id, step_key=run.idempotency_key, made_at=now())
        file.due = file.made_at + wait
        db.add(file)
        db.flush()
        # One UPDATE takes the payments, so two runs never get the same one.
        first_sent = func.coalesce(Payment.sent_on, today())
        taking = update(Payment).filter_by(status="pending")
        db.execute(taking.values(status="sent", file_id=file.id, sent_on=first_sent))
        taken = db.scalars(select(Payment).filter_by(file_id=file.id).order_by(Payment.id)).all()
        if not taken:
            return None  # without a commit, so no empty file is listed
        output = io.BytesIO()
        rows = ([p.reference, p.payee, p.account, baht(p.satang)] for p in taken)
        write_csv(output, ["reference", "payee", "account", "amount"], rows)
        # Kept in our own table, because a tarry.File is deleted with its job.
        file.content, file.payments = output.getvalue(), len(taken)
        file.satang = sum(payment.satang for payment in taken)
        commit_step(db, file.id)
        return file.id


def _deadline(file_id: int) -> datetime:
    with sessions() as db:
        return db.get_one(BankFile, file_id).due.replace(tzinfo=ZoneInfo(ZONE))


def _count(file_id: int) -> Counter[str]:
    with sessions() as db:
        return Counter(db.scalars(select(Payment.status).filter_by(file_id=file_id)))


def _report(file_id: int) -> None:
    count = _count(file_id)
    _tell(file_id, "is answered", f"Paid: {count['paid']}. Rejected: {count['rejected']}.\n")


@app.task(queue="bank")
def withdraw(file_id: int | None) -> None:
    """Make the payments that have no result pending again. It is safe to run twice."""
    if file_id is None:
        return
    with sessions.begin() as db:
        file = db.get_one(BankFile, file_id)
        unanswered = update(Payment).filter_by(file_id=file_id, status="sent")
        if db.connection().execute(unanswered.values(status="pending")).rowcount:
            file.withdrawn = True
    if file.withdrawn:
        text = (
            "Its payments that have no result are pending again. Before you make a new file, "
            "ask the bank whether it has paid them. You can still import a late result.\n"
        )
        _tell(file_id, "is withdrawn", text)


def _tell(file_id: int, news: str, text: str) -> None:
    once = mail.send.using(key=f"bank file {file_id} {news}: {tarry.current().id}")
    once.enqueue(current_user.get().email, f"Bank file {file_id} {news}", text)

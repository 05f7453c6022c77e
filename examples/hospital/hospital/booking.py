"""Booking is not a job: the patient needs its answer now. Only the email is one."""

from datetime import date, time
from typing import Any

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session
from sqlalchemy.orm.exc import StaleDataError

from hospital import mail
from hospital.core import WEEK, app, commit, today
from hospital.errors import Conflict
from hospital.models import Appointment, Doctor

SLOTS = [time(hour, minute) for hour in range(8, 17) for minute in (0, 30)]

_CHANGED = "Someone else has changed this since you opened it. Nothing was saved."


def book(db: Session, doctor: Doctor, **details: Any) -> Appointment:
    appointment = Appointment(doctor=doctor, **details)
    db.add(appointment)
    try:
        _flush(db)
    except Conflict:
        # A double click, or a request that was sent again, finds its own booking in the slot.
        if same := db.scalar(select(Appointment).filter_by(doctor_id=doctor.id, **details)):
            return same
        raise
    _commit_and_tell(db, appointment, "booked")
    return appointment


def change(db: Session, appointment: Appointment, version: int, **details: Any) -> None:
    _check_is_ahead(appointment.day)
    edit(db, appointment, version, **details)
    if appointment.version != version:  # it stays the same if no value has changed
        _commit_and_tell(db, appointment, "changed")


def cancel(db: Session, appointment: Appointment, version: int) -> None:
    _check_is_ahead(appointment.day)
    edit(db, appointment, version)
    db.delete(appointment)
    _flush(db)
    _commit_and_tell(db, appointment, "cancelled")


def edit(db: Session, row: Appointment | Doctor, version: int, **changes: Any) -> None:
    """Change a row, unless it has changed since the user saw it at `version`."""
    if row.version != version:
        raise Conflict(_CHANGED)
    for name, value in changes.items():
        setattr(row, name, value)
    _flush(db)


def _check_is_ahead(day: date) -> None:
    if day < today():
        raise Conflict("That appointment is in the past. Book a new one.")


def _flush(db: Session) -> None:
    """The database decides between two requests that race: no lock is needed."""
    try:
        db.flush()
    except (IntegrityError, StaleDataError) as error:
        db.rollback()
        taken = isinstance(error, IntegrityError)
        raise Conflict("That slot is taken." if taken else _CHANGED) from None


def _commit_and_tell(db: Session, appointment: Appointment, news: str) -> None:
    """The text is written now, since the row may be changed or gone when the job runs."""
    doctor, when = appointment.doctor, f"{appointment.day} at {appointment.slot:%H:%M}"
    subject = f"Appointment {news}: {when}"
    fact = f"on {when} is cancelled" if news == "cancelled" else f"is on {when}"
    text = f"{appointment.patient},\n\nYour appointment with {doctor.name} {fact}.\n"
    tagged = tell_patient.using(tags=[f"patients:{doctor.branch}", f"appointment:{appointment.id}"])
    call = tagged.prepare(appointment.id, appointment.email, subject, text)
    commit(db, call, outdates=f"doctors:{doctor.branch}")


# Without an order, a confirmation that has to be retried would arrive after the cancellation.
@app.task(queue="mail", ordered="appointment_id", keep=WEEK, hide_args=["text"])
def tell_patient(appointment_id: int, to: str, subject: str, text: str) -> None:
    mail.send(to, subject, text)  # a plain call, so it runs as part of this job

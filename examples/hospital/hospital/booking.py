"""Booking is not a job: the patient needs its answer now. Only the email is one."""

from datetime import date, time
from typing import Any

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session
from sqlalchemy.orm.exc import StaleDataError

from hospital import mail
from hospital.core import app, commit
from hospital.models import Appointment, Doctor

_CHANGED = "Someone else has changed this. Load it again, then repeat your edit."


class Conflict(Exception):
    """Another request has changed the row, or has taken the slot."""


def book(
    db: Session, doctor: Doctor, day: date, slot: time, patient: str, email: str
) -> Appointment:
    appointment = Appointment(doctor=doctor, day=day, slot=slot, patient=patient, email=email)
    db.add(appointment)
    _save(db, appointment)
    return appointment


def move(db: Session, appointment: Appointment, version: int, day: date, slot: time) -> None:
    edit(db, appointment, version, day=day, slot=slot)
    _save(db, appointment)


def cancel(db: Session, appointment: Appointment) -> None:
    db.delete(appointment)
    _flush(db)
    db.commit()


def _save(db: Session, appointment: Appointment) -> None:
    _flush(db)
    commit(db, confirm.prepare(appointment))


def edit(db: Session, row: Appointment | Doctor, version: int, **changes: Any) -> None:
    """Change a row, unless it has changed since the user saw it at `version`."""
    if row.version != version:
        raise Conflict(_CHANGED)
    for name, value in changes.items():
        setattr(row, name, value)
    _flush(db)


def _flush(db: Session) -> None:
    """The database decides between two requests that race: no lock is needed."""
    try:
        db.flush()
    except IntegrityError:
        raise Conflict("That slot is taken.") from None
    except StaleDataError:
        raise Conflict(_CHANGED) from None


@app.task(queue="mail", missing="skip")  # no email for an appointment that is gone by now
def confirm(appointment: Appointment) -> None:
    mail.send(
        appointment.email,
        f"Your appointment on {appointment.day}",
        f"{appointment.patient},\n\n{appointment.doctor.name} will see you "
        f"on {appointment.day} at {appointment.slot:%H:%M}.\n",
    )

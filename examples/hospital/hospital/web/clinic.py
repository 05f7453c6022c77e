"""Requests that are answered at once, with no job."""

from datetime import date, datetime, time
from typing import Annotated, Self

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, StringConstraints, model_validator

from hospital import booking, central, lookups
from hospital.core import commit, now
from hospital.models import Appointment, Doctor
from hospital.web.auth import Db, Id, Me, needs

router = APIRouter(dependencies=[needs("book")])

SLOTS = [time(hour, minute) for hour in range(8, 17) for minute in (0, 30)]

Name = Annotated[str, StringConstraints(True, max_length=200, pattern=r"^\P{Cc}+$")]
Email = Annotated[
    str, StringConstraints(True, max_length=200, pattern=r"^(?-u:[\w.+'-]+@[\w-]+(\.[\w-]+)+)$")
]


class When(BaseModel):
    day: date
    slot: time

    @model_validator(mode="after")
    def _is_open(self) -> Self:
        if self.slot not in SLOTS:
            raise ValueError("a slot starts on the half hour, from 08:00 to 16:30")
        if datetime.combine(self.day, self.slot) < now():
            raise ValueError("that time has passed")
        return self


class NewBooking(When):
    doctor_id: Id
    patient: Name
    email: Email


class Move(When):
    version: int


class Booked(BaseModel):
    id: int
    doctor_id: int
    day: date
    slot: time
    patient: str
    version: int


class DoctorEdit(BaseModel):
    name: Name
    specialty: Name
    version: int


def _doctor(db: Db, user: Me, doctor_id: int) -> Doctor:
    doctor = db.get(Doctor, doctor_id)
    if doctor is None or doctor.branch != user.branch:
        raise HTTPException(404, "There is no such doctor.")
    return doctor


def _appointment(db: Db, user: Me, appointment_id: int) -> Appointment:
    appointment = db.get(Appointment, appointment_id)
    if appointment is None or appointment.doctor.branch != user.branch:
        raise HTTPException(404, "There is no such appointment.")
    return appointment


@router.post("/appointments", status_code=201, response_model=Booked)
def book(body: NewBooking, db: Db, user: Me) -> Appointment:
    doctor = _doctor(db, user, body.doctor_id)
    return booking.book(db, doctor, body.day, body.slot, body.patient, body.email)


@router.get("/appointments/{id}", response_model=Booked)
def show(id: Id, db: Db, user: Me) -> Appointment:
    return _appointment(db, user, id)


@router.put("/appointments/{id}", response_model=Booked)
def move(id: Id, body: Move, db: Db, user: Me) -> Appointment:
    appointment = _appointment(db, user, id)
    booking.move(db, appointment, body.version, body.day, body.slot)
    return appointment


@router.delete("/appointments/{id}", status_code=204)
def cancel(id: Id, db: Db, user: Me) -> None:
    booking.cancel(db, _appointment(db, user, id))


@router.get("/doctors")
def doctors(user: Me) -> list[lookups.ListedDoctor]:
    return lookups.doctors(user.branch)


@router.put("/doctors/{id}", status_code=204, dependencies=[needs("admin")])
def edit_doctor(id: Id, body: DoctorEdit, db: Db, user: Me) -> None:
    booking.edit(db, _doctor(db, user, id), body.version, name=body.name, specialty=body.specialty)
    commit(db, outdates="doctors")


@router.get("/patients/{id}/coverage")
async def coverage(id: Id) -> dict[central.Topic, central.Answer]:
    return await central.coverage(id)

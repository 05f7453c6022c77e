"""The screens Book, Appointments, Doctors and Patient. Each request gets its answer at once."""

from datetime import date, datetime, time, timedelta
from typing import Annotated, Any, Self

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, model_validator
from sqlalchemy import select

from hospital import booking, central, lookups
from hospital.core import app, commit, now, today
from hospital.models import Appointment, Doctor
from hospital.web.auth import Db, Me, needs
from hospital.web.fields import Day, Email, Id, Name
from hospital.web.jobs import latest, shown

router = APIRouter(dependencies=[needs("book")])

MAX_AHEAD = timedelta(2 * 365)
PAGE = 50


class When(BaseModel):
    day: Day
    slot: time

    @model_validator(mode="after")
    def _is_open(self) -> Self:
        if self.slot not in booking.SLOTS:
            raise ValueError("A slot starts on the half hour, from 08:00 to 16:30.")
        if datetime.combine(self.day, self.slot) < now():
            raise ValueError(f"{self.day} at {self.slot:%H:%M} has passed.")
        if self.day > today() + MAX_AHEAD:
            raise ValueError(f"{self.day} is more than two years ahead. Check the year.")
        return self


class NewBooking(When):
    doctor_id: Id
    patient: Name
    patient_number: Id | None = None
    email: Email


class Change(When):
    version: int
    email: Email | None = None  # to correct it


class Booked(BaseModel):
    id: int
    doctor_id: int
    day: date
    slot: time
    patient: str
    patient_number: int | None
    email: str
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
        raise HTTPException(404, "There is no such appointment. Someone may have cancelled it.")
    return appointment


@router.post("/appointments", status_code=201, response_model=Booked)
def book(body: NewBooking, db: Db, user: Me) -> Appointment:
    doctor = _doctor(db, user, body.doctor_id)
    return booking.book(db, doctor, **body.model_dump(exclude={"doctor_id"}))


@router.get("/appointments", response_model=list[Booked])
def appointments(
    db: Db,
    user: Me,
    start: Day | None = None,
    doctor_id: Id | None = None,
    patient: Name | None = None,
    page: Annotated[int, Query(ge=0, lt=10**6)] = 0,
) -> list[Appointment]:
    """50 to a page, from the day `start`. `patient` is a part of the name."""
    query = select(Appointment).join(Doctor).where(Doctor.branch == user.branch)
    query = query.where(Appointment.day >= (start or today()))
    if doctor_id:
        query = query.where(Doctor.id == doctor_id)
    if patient:
        query = query.where(Appointment.patient.icontains(patient, autoescape=True))
    query = query.order_by(Appointment.day, Appointment.slot, Doctor.id)
    return list(db.scalars(query.offset(page * PAGE).limit(PAGE)))


@router.get("/appointments/{id}", response_model=Booked)
def show(id: Id, db: Db, user: Me) -> Appointment:
    return _appointment(db, user, id)


@router.put("/appointments/{id}", response_model=Booked)
def change(id: Id, body: Change, db: Db, user: Me) -> Appointment:
    appointment = _appointment(db, user, id)
    booking.change(db, appointment, **body.model_dump(exclude_none=True))
    return appointment


@router.delete("/appointments/{id}", status_code=204)
def cancel(id: Id, version: int, db: Db, user: Me) -> None:
    booking.cancel(db, _appointment(db, user, id), version)


@router.get("/emails")
def emails_to_patients(user: Me) -> list[dict[str, Any]]:
    """So that a clerk sees whom to phone instead."""
    return [
        {"job": shown(job), "to": job.args["to"], "subject": job.args["subject"]}
        for job in latest(app.jobs(tag=f"patients:{user.branch}"))
    ]


@router.get("/doctors")
def doctors(user: Me) -> list[lookups.ListedDoctor]:
    return lookups.doctors(user.branch)


@router.get("/doctors/{id}/slots")
def free_slots(id: Id, day: Day, db: Db, user: Me) -> list[time]:
    booked = select(Appointment.slot).filter_by(doctor=_doctor(db, user, id), day=day)
    free = set(booking.SLOTS).difference(db.scalars(booked))
    return sorted(slot for slot in free if datetime.combine(day, slot) > now())


@router.put("/doctors/{id}", status_code=204, dependencies=[needs("admin")])
def edit_doctor(id: Id, body: DoctorEdit, db: Db, user: Me) -> None:
    booking.edit(db, _doctor(db, user, id), **body.model_dump())
    commit(db, outdates=f"doctors:{user.branch}")


@router.get("/patients/{id}/coverage")
async def coverage(id: Id) -> dict[central.Topic, central.Answer | None]:
    return await central.coverage(id)

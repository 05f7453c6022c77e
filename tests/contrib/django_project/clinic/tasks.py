from django.contrib.auth.models import User
from django.db import connection, transaction

import tarry
from clinic.models import Bed, Patient, Visit
from tarry.contrib.django import acurrent_user, app, current_user


@app.task(missing="skip")
def greet(patient: Patient) -> str:
    return f"Hello, {patient.name}"


@app.task
async def agreet(patient: Patient) -> str:
    await patient.arefresh_from_db()
    return f"Hello, {patient.name}"


@app.task
def describe(visit: Visit, beds: list[Bed], doctor: User) -> list[str]:
    return [str(visit.pk), *(f"{bed.ward}{bed.number}" for bed in beds), doctor.username]


@app.task
def admit(name: str) -> None:
    run = tarry.current()
    with transaction.atomic():
        Patient.objects.create(name=name)
        run.complete(connection=connection)
        if run.attempt == 1:
            raise OSError("the first attempt rolls back")


@app.task(unique=True)
def who() -> str | None:
    return (user := current_user()) and user.username


@app.task
async def awho() -> str | None:
    return (user := await acurrent_user()) and user.username


@app.cached(ttl=3600)
def menu() -> str:
    return f"menu of {current_user()}"


@app.task
def delegate() -> str:
    return awho.enqueue().id


@app.task
def export() -> tarry.File:
    return app.files.save(b"a,b\n" * 400_000, "visits.csv")

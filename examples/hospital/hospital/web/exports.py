"""The screens Exports and Roster. A request starts a job, and answers 202 at once."""

from contextlib import suppress
from typing import Any, Self

from fastapi import APIRouter
from pydantic import BaseModel, field_validator, model_validator
from sqlalchemy import select

import tarry
from hospital.core import app
from hospital.exports import Format, email_key, export_appointments
from hospital.models import Transfer, User
from hospital.passwords import saslprep
from hospital.roster import send_roster
from hospital.web.auth import Db, Me, needs
from hospital.web.fields import Day
from hospital.web.jobs import accepted, latest, shown

router = APIRouter()

MAX_DAYS = 366


class Export(BaseModel):
    start: Day
    end: Day
    format: Format = "pdf"
    password: str | None = None

    @field_validator("password")
    @classmethod
    def _suits_a_pdf(cls, password: str | None) -> str | None:
        if password is not None:  # an empty one is refused, and never means "no password"
            saslprep(password)
        return password

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.end < self.start:
            raise ValueError("The end is before the start.")
        if (self.end - self.start).days >= MAX_DAYS:
            raise ValueError(f"An export covers at most {MAX_DAYS} days.")
        if self.password and self.format != "pdf":
            raise ValueError("Only a PDF can have a password.")
        return self


@router.post("/exports/appointments", status_code=202, dependencies=[needs("export")])
async def start_export(body: Export, user: Me) -> dict[str, Any]:
    task = export_appointments.using(owner=user.id)
    return accepted(await task.aenqueue(user.branch, **body.model_dump()))


@router.get("/exports", dependencies=[needs("export")])
def my_exports(user: Me) -> list[dict[str, Any]]:
    exports = []
    for job in latest(app.jobs(task=export_appointments.name, owner=user.id)):
        export = {name: job.args[name] for name in ("start", "end", "format")}
        export |= {"job": shown(job), "protected": bool(job.args.get("password"))}
        if job.result:
            export["name"] = job.result.name
            with suppress(tarry.JobNotFound):
                export["email"] = shown(app.job(key=email_key(job.id)).status())
        exports.append(export)
    return exports


@router.post("/roster", status_code=202, dependencies=[needs("admin")])
async def start_roster(user: Me) -> dict[str, Any]:
    job = await send_roster.using(owner=user.id).aenqueue()
    if job.duplicate:
        with suppress(tarry.InvalidState):
            await job.arun_now()  # it may be waiting an hour for its next attempt
    return accepted(job)


@router.get("/roster", dependencies=[needs("admin")])
def latest_rosters(user: Me) -> list[dict[str, Any]]:
    return [
        {
            "job": shown(job),
            "name": job.result and job.result.name,
            "mine": job.owner == str(user.id),
        }
        for job in latest(app.jobs(task=send_roster.name), 5)
    ]


@router.get("/transfers", dependencies=[needs("admin")])
def latest_transfers(db: Db) -> list[dict[str, Any]]:
    query = select(Transfer.__table__, User.email.label("starter")).outerjoin(User)
    return [row._asdict() for row in db.execute(query.order_by(Transfer.id.desc()).limit(100))]

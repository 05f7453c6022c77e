"""Requests that start a job and answer 202 at once, and those that follow the job."""

from datetime import date, datetime
from typing import Any, Self

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field, model_validator
from sqlalchemy import select

import tarry
from hospital import bank, exports, roster
from hospital.bank_file import DateOrder
from hospital.core import app
from hospital.models import Transfer
from hospital.web.auth import Db, Me, needs
from tarry.contrib.asgi import job_download, job_events, job_status

router = APIRouter()

MAX_DAYS = 366
MAX_UPLOAD = 5 << 20


class Export(BaseModel):
    start: date
    end: date
    format: exports.Format = "pdf"
    password: str | None = Field(None, min_length=8, max_length=40)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.end < self.start:
            raise ValueError("the end is before the start")
        if (self.end - self.start).days >= MAX_DAYS:
            raise ValueError(f"an export covers at most {MAX_DAYS} days")
        if self.password and self.format != "pdf":
            raise ValueError("only a PDF can have a password")
        return self


class LoggedTransfer(BaseModel):
    at: datetime
    name: str
    rows: int
    size: int
    error: str | None
    started_by: int | None


def _accepted(prefix: str, job: tarry.Job[Any]) -> dict[str, str]:
    return {"id": job.id, "url": f"{prefix}/{job.id}"}


@router.post("/exports/appointments", status_code=202, dependencies=[needs("export")])
async def export_appointments(body: Export, user: Me) -> dict[str, str]:
    task = exports.export_appointments.using(owner=user.id)
    job = await task.aenqueue(body.start, body.end, body.format, body.password)
    return _accepted("/exports", job)


@router.post("/bank/payments", status_code=202, dependencies=[needs("bank")])
async def export_payments(user: Me) -> dict[str, str]:
    return _accepted("/bank", await bank.export_payments.using(owner=user.id).aenqueue())


@router.post("/bank/results", status_code=202, dependencies=[needs("bank")])
async def import_results(
    request: Request, user: Me, date_order: DateOrder | None = None
) -> dict[str, str]:
    """The body is the file itself."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_UPLOAD:
            raise HTTPException(413, f"A result file has at most {MAX_UPLOAD >> 20} MiB.")
    file = await app.files.asave(bytes(body), name="results.csv")
    job = await bank.import_results.using(owner=user.id).aenqueue(file, date_order)
    return _accepted("/bank", job)


@router.post("/roster", status_code=202, dependencies=[needs("admin")])
async def send_roster(user: Me) -> dict[str, str]:
    return _accepted("/roster", await roster.send_roster.using(owner=user.id).aenqueue())


@router.get("/transfers", response_model=list[LoggedTransfer], dependencies=[needs("admin")])
def latest_transfers(db: Db) -> list[Transfer]:
    return list(db.scalars(select(Transfer).order_by(Transfer.id.desc()).limit(100)))


# A job's owner sees its progress and a safe error. To anyone else it doesn't exist.
following = APIRouter()


@following.get("/{id}")
async def status(id: str, user: Me) -> Response:
    return await job_status(app, id, owner=user.id, show_result=True)


@following.get("/{id}/events")
async def events(id: str, user: Me) -> Response:
    return await job_events(app, id, owner=user.id, show_result=True)


@following.get("/{id}/file")
async def download(id: str, user: Me) -> Response:
    return await job_download(app, id, owner=user.id)


for prefix in ("/exports", "/bank", "/roster"):
    router.include_router(following, prefix=prefix)

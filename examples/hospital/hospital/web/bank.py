"""The screen Bank: payment runs, their files, and the bank's results."""

import io
from datetime import timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Body, HTTPException, Request, Response
from sqlalchemy import func, select

from hospital.bank import import_results
from hospital.core import app, today
from hospital.errors import Conflict
from hospital.exports import write_csv
from hospital.models import BankFile, Payment, baht
from hospital.payments import pay
from hospital.spellings import DateOrder
from hospital.web.auth import Db, Me, needs
from hospital.web.fields import Id
from hospital.web.jobs import accepted, latest, shown

router = APIRouter(prefix="/bank", dependencies=[needs("bank")])

MAX_UPLOAD = 5 << 20

Wait = Annotated[timedelta, Body(embed=True, gt=timedelta(0), le=timedelta(30))]


@router.post("/payments", status_code=202)
def start_run(db: Db, user: Me, wait: Wait = timedelta(3)) -> dict[str, Any]:
    """`wait` is how long the bank has to send its results, in seconds."""
    if not db.scalar(select(Payment.id).filter_by(status="pending").limit(1)):
        raise Conflict("Nothing is pending, so no file was made.")
    job = pay.using(owner=user.id).enqueue(wait)
    if job.duplicate:
        raise Conflict("Nothing else is pending. The file is being made.")
    return accepted(job)


@router.post("/results", status_code=202)
async def start_import(
    request: Request,
    user: Me,
    name: str = "",
    date_order: DateOrder | None = None,
    corrects: bool = False,
) -> dict[str, Any]:
    """The body is the file itself."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_UPLOAD:
            raise HTTPException(413, f"A result file has at most {MAX_UPLOAD >> 20} MiB.")
    label = "".join(filter(str.isprintable, name))[:60]  # tarry takes 255 bytes
    file = await app.files.asave(bytes(body), name=label or "results")
    return accepted(await import_results.using(owner=user.id).aenqueue(file, date_order, corrects))


@router.get("")
def overview(db: Db) -> dict[str, Any]:
    runs = latest(app.jobs(task=pay.name), 5)
    sent = select(func.count()).where(Payment.file_id == BankFile.id, Payment.status == "sent")
    files = db.execute(select(BankFile, sent.scalar_subquery()).order_by(BankFile.id.desc())).all()
    made = {file.job_id for file, _ in files}
    fields = ("id", "name", "made_at", "due", "payments", "satang", "withdrawn")
    open_first = select(Payment.__table__).order_by(
        Payment.settled_on.is_not(None), Payment.id.desc()
    )
    return {
        "pending": db.scalar(select(func.count(Payment.id)).filter_by(status="pending")),
        "making": [shown(job) for job in runs if job.id not in made and job.state != "succeeded"],
        "files": [{n: getattr(file, n) for n in fields} | {"unanswered": k} for file, k in files],
        "imports": [
            {"job": shown(job), "name": job.args["file"].name, "report": job.result}
            for job in latest(app.jobs(task=import_results.name), 5)
        ],
        "payments": [row._asdict() for row in db.execute(open_first.limit(200))],
    }


@router.get("/files/{id}")
def download(id: Id, db: Db) -> Response:
    if not (file := db.get(BankFile, id)):
        raise HTTPException(404, "There is no such file.")
    return _csv(file.content, file.name)


@router.get("/sample-results.csv")
def sample_results(db: Db) -> Response:
    """Stands in for the bank. It rejects every tenth payment that waits for a result."""
    if not (sent := db.scalars(select(Payment).filter_by(status="sent")).all()):
        raise Conflict("No payment waits for a result. Make a payment file first.")
    output = io.BytesIO()
    rows = (
        [p.reference, baht(p.satang), str(today())]
        + (["rejected", "ปิดบัญชี"] if p.id % 10 == 2 else ["paid", ""])
        for p in sent
    )
    write_csv(output, ["reference", "amount", "date", "status", "note"], rows)
    return _csv(output.getvalue(), "sample-results.csv")


def _csv(content: bytes, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, headers=headers, media_type="text/csv")

"""The appointments of the branch, as a PDF or CSV file that is also emailed."""

import csv
import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import IO, Literal

from sqlalchemy import func, select

import tarry
from hospital import mail
from hospital.core import WEEK, app, current_user, sessions
from hospital.models import Appointment, Doctor

Format = Literal["pdf", "csv"]

COLUMNS = ["Date", "Time", "Patient", "Doctor", "Specialty"]
MAX_ATTACHMENT = 10 << 20


@app.task(
    queue="exports",
    timeout=600,  # which gives the job a process to itself
    unique=True,  # a double click is one job
    concurrency=2,
    fair="branch",  # branches take turns for those two places
    attempts=3,
    keep=WEEK,
    hide_args=["password"],
)
def export_appointments(
    branch: str, start: date, end: date, format: Format = "pdf", password: str | None = None
) -> tarry.File:
    run = tarry.current()
    file = run.step("render", _render, branch, start, end, format, password)
    run.step("email", _email, file, start, end)
    return file


def email_key(export_id: str) -> str:
    """The key makes the enqueue safe to repeat, and lets the page find the email's job."""
    return f"email of export {export_id}"


def _render(
    branch: str, start: date, end: date, format: Format, password: str | None
) -> tarry.File:
    rows = _rows(branch, start, end)
    with tempfile.TemporaryFile() as output:
        if format == "pdf":
            from hospital import pdf  # here, so that the web process never loads a PDF library

            title = f"Appointments in {branch}, {start} to {end}"
            pdf.write(output, title, COLUMNS, [68, 40, 180, 150, 85], rows, password)
        else:
            write_csv(output, COLUMNS, rows)
        output.seek(0)
        return app.files.save(output, name=f"appointments-{start}-{end}.{format}")


def _rows(branch: str, start: date, end: date) -> Iterator[list[str]]:
    run = tarry.current()
    query = (
        select(Appointment.day, Appointment.slot, Appointment.patient)
        .add_columns(Doctor.name, Doctor.specialty)
        .join(Doctor)
        .where(Doctor.branch == branch, Appointment.day.between(start, end))
    )
    ordered = query.order_by(Appointment.day, Appointment.slot, Doctor.id)
    with sessions() as db:
        total = db.scalar(select(func.count()).select_from(query.subquery()))
        rows = db.execute(ordered.execution_options(yield_per=1000))
        for done, (day, slot, *names) in enumerate(rows, 1):
            yield [day.isoformat(), f"{slot:%H:%M}", *names]
            run.progress(done, total, "Rendering")


def _email(file: tarry.File, start: date, end: date) -> None:
    attached = file.size <= MAX_ATTACHMENT
    where = "is attached" if attached else "is too large to attach. Download it from Exports"
    text = f"Your export of the appointments from {start} to {end} {where}.\n"
    once = mail.send.using(key=email_key(tarry.current().id))
    once.enqueue(current_user.get().email, "Your export is ready", text, file if attached else None)


def write_csv(output: IO[bytes], columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Excel needs the byte-order mark to read UTF-8, and would run what looks like a formula."""
    text = io.TextIOWrapper(output, "utf-8-sig", newline="")
    writer = csv.writer(text)
    writer.writerow(columns)
    for row in rows:
        writer.writerow(f"'{cell}" if cell.lstrip().startswith(_FORMULA) else cell for cell in row)
    text.detach()


_FORMULA = ("=", "+", "-", "@")

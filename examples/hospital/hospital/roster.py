"""The staff roster: every employee in a workbook, sent to the payroll provider by SFTP."""

import asyncio
import tempfile
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import func, select

import tarry
from hospital.core import WEEK, app, current_user, now, sessions
from hospital.models import Employee, Transfer
from hospital.settings import ZONE

COLUMNS = {"Code": 10, "Name": 34, "Department": 16, "Branch": 12, "Hired": 12}  # with widths


@dataclass(frozen=True)
class Roster:
    file: tarry.File
    rows: int


@app.cron(
    "40 3 * * *", tz=ZONE, queue="exports", timeout=3600, concurrency=1, unique=True, keep=WEEK
)
def send_roster() -> tarry.File:
    run = tarry.current()
    roster = run.step("build", _build)
    run.step("upload", _upload, roster)
    return roster.file


def _build() -> Roster:
    from hospital import xlsx

    run = tarry.current()
    query = select(
        Employee.code, Employee.name, Employee.department, Employee.branch, Employee.hired_on
    ).order_by(Employee.id)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"roster-{now():%Y%m%d-%H%M%S}.xlsx")
        with xlsx.Table(path, "Staff", COLUMNS) as table, sessions() as db:
            total = db.scalar(select(func.count(Employee.id)))
            for rows in db.execute(query.execution_options(yield_per=2000)).partitions():
                table.extend(rows)
                run.progress(table.rows, total, "Writing")
        with path.open("rb") as stream:
            return Roster(app.files.save(stream, name=path.name), table.rows)


def _upload(roster: Roster) -> None:
    from hospital import sftp

    try:
        asyncio.run(sftp.upload(roster.file))
    except Exception as error:
        _log(roster, (str(error) or type(error).__name__)[:200])
        raise
    _log(roster, None)


def _log(roster: Roster, error: str | None) -> None:
    user = current_user.get(None)
    entry = Transfer(name=roster.file.name, rows=roster.rows, size=roster.file.size, error=error)
    entry.at, entry.started_by = now(), user.id if user else None
    with sessions.begin() as db:
        db.add(entry)

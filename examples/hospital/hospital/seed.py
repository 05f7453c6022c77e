"""Create the tables and fill them with synthetic data: `python -m hospital.seed`."""

import secrets
from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from itertools import islice
from typing import Any

from sqlalchemy import Engine, insert, inspect, select
from sqlalchemy.orm import Session

from hospital import settings
from hospital.models import (
    Appointment,
    Base,
    Discount,
    Doctor,
    Employee,
    Payment,
    User,
    connect,
    hash_token,
)

Rows = Iterator[dict[str, Any]]

SPECIALTIES = ["Cardiology", "Dermatology", "Neurology", "Paediatrics", "Radiology"]
USERS = [("admin", "Bangkok"), ("clerk", "Bangkok"), ("clerk", "Hanoi")]
_DOCTORS, UPCOMING = 20, 6  # in each branch

# Each says "sample patient", "sample doctor" or "sample employee", in Thai and in Vietnamese.
_PATIENT = ("ผู้ป่วยตัวอย่าง ที่", "Bệnh nhân Mẫu số")
_DOCTOR = ("แพทย์ตัวอย่าง ที่", "Bác sĩ Mẫu số")
_EMPLOYEE = ("เจ้าหน้าที่ตัวอย่าง ที่", "Nhân viên Mẫu số")


def _name(words: tuple[str, str], number: int) -> str:
    return f"{words[number % 2]} {number + 1}"


def seed(engine: Engine, appointments: int = 10_000, employees: int = 5_000) -> None:
    """`appointments` is Bangkok's number; Hanoi gets a tenth. Data that is there already stays."""
    if engine.name == "sqlite":
        with engine.connect() as connection:  # so that a long export blocks no booking
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
    Base.metadata.create_all(engine)
    _add_new_columns(engine)
    with Session(engine) as db, db.begin():
        if db.scalar(select(User).limit(1)):
            return
        _insert(db, User, _users())
        for branch, count in [("Bangkok", appointments), ("Hanoi", appointments // 10)]:
            _insert(db, Doctor, _doctors(branch))
            doctors = db.scalars(select(Doctor.id).filter_by(branch=branch).order_by(Doctor.id))
            _insert(db, Appointment, _appointments(list(doctors), count))
        _insert(db, Employee, _employees(employees))
        _insert(db, Payment, _payments())
        _insert(db, Discount, [{"code": f"SAMPLE{n}", "percent": n} for n in (5, 10, 15)])


def _add_new_columns(engine: Engine) -> None:
    """To tables that an earlier release made. Your own application would use migrations."""
    with engine.begin() as connection:
        for name, table in Base.metadata.tables.items():
            present = {column["name"] for column in inspect(connection).get_columns(name)}
            for new in (column for column in table.columns if column.name not in present):
                kind = new.type.compile(engine.dialect)
                connection.exec_driver_sql(f"ALTER TABLE {name} ADD {new.name} {kind}")


def _insert(db: Session, model: type[Base], rows: Iterable[dict[str, Any]]) -> None:
    rows = iter(rows)
    while batch := list(islice(rows, 5_000)):
        db.execute(insert(model), batch)


def _users() -> Rows:
    for role, branch in USERS:
        email = f"{role}.{branch.lower()}@example.com"
        yield {"name": f"Sample {role}", "email": email, "branch": branch, "role": role}


def _doctors(branch: str) -> Rows:
    first = _DOCTORS * (branch == "Hanoi")
    for n in range(first, first + _DOCTORS):
        specialty = SPECIALTIES[n % len(SPECIALTIES)]
        yield {"name": _name(_DOCTOR, n), "specialty": specialty, "branch": branch, "version": 1}


def _appointments(doctors: list[int], count: int) -> Rows:
    """Backwards from yesterday, with 18 slots a day for each doctor. Then a few that are ahead."""
    for n in range(count + UPCOMING):
        turn, doctor = divmod(n, len(doctors))
        days, slot = divmod(turn, 18) if n < count else (-10 - n % 3, 12 + (n - count))
        yield {
            "doctor_id": doctors[doctor],
            "day": date.today() - timedelta(days + 1),
            "slot": time(8 + slot // 2, slot % 2 * 30),
            "patient": f"{_PATIENT[n % 3 % 2]} {n + 1}",
            "patient_number": n + 1,
            "email": f"patient{n + 1}@example.com",
            "version": 1,
        }


def _employees(count: int) -> Rows:
    for n in range(count):
        yield {
            "code": f"{n + 1:07}",
            "name": _name(_EMPLOYEE, n),
            "department": SPECIALTIES[n % len(SPECIALTIES)],
            "branch": ("Bangkok", "Hanoi")[n % 2],
            "hired_on": date(2010, 1, 1) + timedelta(n * 37 % 5_000),
        }


def _payments() -> Rows:
    for n in range(12):
        yield {
            "reference": f"PAY-{n + 1:04}",
            "payee": _name(_DOCTOR, n),
            "account": f"000-0-{n + 1:05}-0",
            "satang": 125_050 * (n + 1),
        }


def issue_tokens(engine: Engine) -> dict[str, str]:
    """Replace each user's sign-in token. The keys are names such as "Bangkok admin"."""
    tokens = {}
    with Session(engine) as db, db.begin():
        for user in db.scalars(select(User).order_by(User.id)).all():
            tokens[f"{user.branch} {user.role}"] = token = secrets.token_urlsafe(24)
            user.token_hash = hash_token(token)
    return tokens


if __name__ == "__main__":
    database = connect(settings.DATABASE_URL)
    seed(database)
    for who, secret in issue_tokens(database).items():
        print(f"{who}: open /#{secret}")

"""The hospital's own tables. Their prefix lets them share a database with anything else."""

import hashlib
from datetime import date, datetime, time
from typing import Any, ClassVar

from sqlalchemy import (
    BigInteger,
    Engine,
    ForeignKey,
    LargeBinary,
    String,
    UniqueConstraint,
    create_engine,
    make_url,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

# A MySQL database may default to Latin-1, which has no Thai.
_TEXT = String(200).with_variant(String(200, "utf8mb4_bin"), "mysql", "mariadb")
_DRIVERS = {
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
}


def connect(address: str) -> Engine:
    """An engine for a URL as tarry spells it, on the driver that tarry uses."""
    url = make_url(address)
    if url.drivername == "sqlite":
        return create_engine(url, connect_args={"timeout": 30})
    url = url.set(drivername=_DRIVERS.get(url.drivername, url.drivername))
    return create_engine(url, isolation_level="READ COMMITTED", pool_pre_ping=True)


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def baht(satang: int) -> str:
    return f"{satang // 100}.{satang % 100:02}"


class Base(DeclarativeBase):
    type_annotation_map: ClassVar[dict[Any, Any]] = {str: _TEXT}

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)


class User(Base):
    __tablename__ = "hospital_users"

    name: Mapped[str]
    email: Mapped[str]
    branch: Mapped[str]
    role: Mapped[str]
    token_hash: Mapped[str | None] = mapped_column(unique=True)


class Delegate(Base):
    """A user who holds a second role for a while."""

    __tablename__ = "hospital_delegates"

    user_id: Mapped[int] = mapped_column(ForeignKey(User.id))
    role: Mapped[str]
    last_day: Mapped[date]


class Doctor(Base):
    __tablename__ = "hospital_doctors"

    name: Mapped[str]
    specialty: Mapped[str]
    branch: Mapped[str]
    version: Mapped[int] = mapped_column()

    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class Appointment(Base):
    __tablename__ = "hospital_appointments"
    # Without autoincrement, SQLite gives a cancelled appointment's id to the next one.
    __table_args__ = (UniqueConstraint("doctor_id", "day", "slot"), {"sqlite_autoincrement": True})

    doctor_id: Mapped[int] = mapped_column(ForeignKey(Doctor.id))
    doctor: Mapped[Doctor] = relationship(lazy="joined")
    day: Mapped[date] = mapped_column(index=True)
    slot: Mapped[time]
    patient: Mapped[str]
    patient_number: Mapped[int | None]  # as the central API knows the patient
    email: Mapped[str]
    version: Mapped[int] = mapped_column()

    # An UPDATE matches only the version that was read, so no edit overwrites another.
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class BankFile(Base):
    """The payments of one run, exactly as they went to the bank."""

    __tablename__ = "hospital_bank_files"

    job_id: Mapped[str]
    step_key: Mapped[str] = mapped_column(unique=True)
    made_at: Mapped[datetime]
    due: Mapped[datetime]  # for the results
    payments: Mapped[int] = mapped_column(default=0)
    satang: Mapped[int] = mapped_column(BigInteger, default=0)
    withdrawn: Mapped[bool] = mapped_column(default=False)
    content: Mapped[bytes] = mapped_column(LargeBinary(2**24), default=b"", deferred=True)

    @property
    def name(self) -> str:
        return f"{'withdrawn-' * self.withdrawn}payments-{self.made_at:%Y-%m-%d}-{self.id}.csv"


class Payment(Base):
    __tablename__ = "hospital_payments"

    reference: Mapped[str] = mapped_column(unique=True)
    payee: Mapped[str]
    account: Mapped[str]
    satang: Mapped[int]  # hundredths of a baht
    status: Mapped[str] = mapped_column(default="pending")  # then sent, then paid or rejected
    file_id: Mapped[int | None] = mapped_column(ForeignKey(BankFile.id), index=True)
    sent_on: Mapped[date | None]  # for the first time
    settled_on: Mapped[date | None]
    note: Mapped[str] = mapped_column(default="")
    imported_by: Mapped[int | None] = mapped_column(ForeignKey(User.id))


class Employee(Base):
    __tablename__ = "hospital_employees"

    code: Mapped[str]
    name: Mapped[str]
    department: Mapped[str]
    branch: Mapped[str]
    hired_on: Mapped[date]


class Transfer(Base):
    """One try at sending a file by SFTP."""

    __tablename__ = "hospital_transfers"

    at: Mapped[datetime]
    name: Mapped[str]
    rows: Mapped[int]
    size: Mapped[int]
    error: Mapped[str | None]
    started_by: Mapped[int | None] = mapped_column(ForeignKey(User.id))  # None for the schedule


class FundRate(Base):
    __tablename__ = "hospital_fund_rates"

    at: Mapped[datetime] = mapped_column(index=True)
    fund: Mapped[str]
    basis_points: Mapped[int]


class DailyCount(Base):
    __tablename__ = "hospital_daily_counts"

    day: Mapped[date]
    branch: Mapped[str]
    appointments: Mapped[int]


class Discount(Base):
    __tablename__ = "hospital_discounts"

    code: Mapped[str]
    percent: Mapped[int]

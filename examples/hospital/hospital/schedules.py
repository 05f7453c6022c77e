"""Scheduled work. Every worker fires schedules, and each tick still makes one job."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import httpx
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

import tarry
from hospital import settings
from hospital.core import app, commit, get_db, now
from hospital.models import Appointment, DailyCount, Delegate, Discount, Doctor, FundRate, Transfer
from hospital.settings import ZONE

partner = app.breaker("partner", on=httpx.HTTPError)


def _due() -> datetime:
    """The tick's time, which a late run or a retry shares. A run started by hand may have none."""
    tick = tarry.current().tick
    return (tick.astimezone(ZoneInfo(ZONE)) if tick else now()).replace(tzinfo=None, microsecond=0)


# One attempt, since the next tick is the retry.
@app.cron(settings.RATES_CRON, tz=ZONE, attempts=1, keep=3600)
def fetch_fund_rates(db: Session = tarry.Depends(get_db)) -> None:
    at, url = _due(), settings.required("HOSPITAL_PARTNER_URL")
    rates = httpx.get(f"{url}/rates", params={"at": at.isoformat()}).raise_for_status().json()
    db.execute(delete(FundRate).filter_by(at=at))  # so that running twice does no harm
    db.add_all(FundRate(at=at, fund=fund, basis_points=rate) for fund, rate in rates.items())
    db.commit()


@app.cron("30 0 * * *", tz=ZONE, catch_up="all")  # after downtime, no day is left out
def count_appointments(db: Session = tarry.Depends(get_db)) -> None:
    day = _due().date() - timedelta(1)
    counts = db.execute(
        select(Doctor.branch, func.count())
        .join(Appointment)
        .where(Appointment.day == day)
        .group_by(Doctor.branch)
    ).all()
    db.execute(delete(DailyCount).filter_by(day=day))
    db.add_all(DailyCount(day=day, branch=branch, appointments=count) for branch, count in counts)
    db.commit()


@app.cron("30 3 * * *", tz=ZONE)
def expire_delegates(db: Session = tarry.Depends(get_db)) -> None:
    db.execute(delete(Delegate).where(Delegate.last_day < _due().date()))
    commit(db, outdates="permissions")


@app.cron("8 * * * *", tz=ZONE, breaker=partner)  # while it is open, the job waits
def push_discounts(db: Session = tarry.Depends(get_db)) -> None:
    discounts = {discount.code: discount.percent for discount in db.scalars(select(Discount))}
    url = settings.required("HOSPITAL_PARTNER_URL")
    headers = {"Idempotency-Key": tarry.current().id}
    httpx.post(f"{url}/discounts", json=discounts, headers=headers).raise_for_status()


@app.cron("0 4 * * *", tz=ZONE, priority=-50)
def clean_up(db: Session = tarry.Depends(get_db)) -> None:
    """Only the hospital's own tables: tarry prunes its jobs and files by itself."""
    db.execute(delete(FundRate).where(FundRate.at < _due() - timedelta(30)))
    db.execute(delete(Transfer).where(Transfer.at < _due() - timedelta(365)))
    db.commit()

from datetime import datetime, timedelta

import pytest

from hospital import core, schedules
from tarry.testing import Clock

DAY = "2040-01-10"


@pytest.fixture
def clock(site):
    clock = Clock(core.app)
    clock.move_to(datetime.fromisoformat(f"{DAY} 00:00:30+07:00"))
    site.drain(cron=True)
    return clock


def ran_by(site, clock, time):
    """The tasks that run on the way to a time in Bangkok."""
    clock.move_to(datetime.fromisoformat(f"{DAY} {time}+07:00"))
    ran = site.drain(cron=True)
    assert {status.state for status in ran} <= {"succeeded"}, ran
    return {s.task.rpartition(".")[2] for s in ran if s.task.startswith("hospital.")}


@pytest.mark.parametrize(
    ("task", "time"),
    [
        ("fetch_fund_rates", "00:01:01"),
        ("push_discounts", "00:08:00"),
        ("count_appointments", "00:30:00"),
        ("expire_delegates", "03:30:00"),
        ("send_roster", "03:40:00"),
        ("clean_up", "04:00:00"),
        ("refresh_tomorrows_patients", "20:00:00"),
    ],
)
def test_a_schedule_is_due_at_its_time_in_bangkok(site, clock, task, time):
    (schedule,) = (s for s in core.app.schedules.all() if s.name.endswith(task))
    assert schedule.next_run == datetime.fromisoformat(f"{DAY} {time}+07:00")


def test_a_night_of_scheduled_work(site, clock):
    site.sql("UPDATE hospital_appointments SET day = '2040-01-09' WHERE id IN (1, 2, 127)")
    site.sql("INSERT INTO hospital_fund_rates VALUES (99, '2039-12-01 00:00:00', 'Old', 1)")
    for user, last_day in [(2, "2040-01-09"), (3, DAY)]:
        site.admin.post("/delegates", json={"user_id": user, "last_day": last_day})
    assert site.clerk.get("/transfers").is_success

    assert len(ran_by(site, clock, "04:00:05")) == 6
    assert site.sql("SELECT day, branch, appointments FROM hospital_daily_counts ORDER BY 2") == [
        ("2040-01-09", "Bangkok", 2),
        ("2040-01-09", "Hanoi", 1),
    ]
    assert site.sql("SELECT DISTINCT at FROM hospital_fund_rates") == [(f"{DAY} 04:00:01.000000",)]
    assert list(site.standins.upstream.discounts.values()) == [
        {"SAMPLE5": 5, "SAMPLE10": 10, "SAMPLE15": 15}
    ]
    assert site.clerk.get("/transfers").status_code == 403
    assert [logged["started_by"] for logged in site.hanoi.get("/transfers").json()] == [None]


def test_after_downtime_every_day_is_counted(site, clock):
    site.sql("UPDATE hospital_appointments SET day = date('2040-01-08', id || ' day') WHERE id < 4")
    clock.advance(timedelta(days=2, hours=1))
    while any(s.task == schedules.count_appointments.name for s in site.drain(cron=True)):
        clock.advance(5)
    days = site.sql("SELECT day FROM hospital_daily_counts ORDER BY 1")
    assert days == [("2040-01-09",), ("2040-01-10",), ("2040-01-11",)]

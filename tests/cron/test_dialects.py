"""Cron lines as other schedulers write them."""

from datetime import UTC, datetime

import pytest

from tarry import Cron, InvalidCron
from tarry._cron import records
from tests.cron.test_expression import START, ticks

pytestmark = pytest.mark.logic


@pytest.mark.parametrize(
    ("line", "plain"),
    [
        ("*/60 * * * *", "0 * * * *"),
        ("0 */24 * * *", "0 0 * * *"),
        ("0/60 5/60 * * * ?", "0 5 * * * ?"),
        ("0 0 */32 */13 *", "0 0 1 1 *"),
        ("0 0 */32 * MON", "0 0 */31 * MON"),
        ("0 /15 * * * ?", "0 */15 * * * ?"),
        ("? 9 ? ? ?", "* 9 ? * ?"),
        ("0 22-2 * * *", "0 22,23,0,1,2 * * *"),
        ("0 21-4/3 * NOV-FEB FRI-MON", "0 21,0,3 * 11,12,1,2 5,6,0,1"),
        ("0 9 * sept tues-thurs", "0 9 * SEP TUE-THU"),
        ("0 15 10 ? * MON-FRI *", "0 15 10 ? * MON-FRI"),
        ("0 0 9 ? * FRIL", "0 0 9 ? * 5L"),
        ("0 0 9 ? * L", "0 0 9 ? * SAT"),
        ("cron(0 9 ? * 2-6 *)", "0 9 ? * MON-FRI"),
        ("cron(15 10 ? * 6L *)", "15 10 ? * 5L"),
        ("cron(0 9 ? * 3#2 *)", "0 9 ? * TUE#2"),
        ("cron(0 9 ? * 2/2 *)", "0 9 ? * MON-SAT/2"),
        ("@every_minute", "* * * * *"),
    ],
)
def test_a_line_with_one_meaning_is_stored_in_the_plain_syntax(cron_app, line, plain):
    status = cron_app.schedules.add("ported", cron_app.work, cron=line)

    stored = records.read_all(cron_app.app._core.store)["ported"]
    assert (status.cron, stored.rule.timing.cron) == (line, plain)
    assert Cron(plain)._stored_form == plain
    assert ticks(Cron(line), START, 5) == ticks(Cron(plain), START, 5)


def test_a_line_can_name_its_zone(cron_app):
    line = "CRON_TZ=Asia/Bangkok 0 9 * * *"
    assert Cron(line) == Cron(line, "Asia/Bangkok") == Cron("0 9 * * *", "Asia/Bangkok")
    assert cron_app.schedules.add("ported", cron_app.work, cron=line).tz == "Asia/Bangkok"
    with pytest.raises(InvalidCron, match="names its own time zone"):
        Cron(line, "Europe/Berlin")


@pytest.mark.parametrize(
    ("line", "days"),
    [
        ("0 0 9 15W 5-8 ?", ["2027-05-14", "2027-06-15", "2027-07-15", "2027-08-16"]),
        ("0 0 9 1W 5 ?", ["2027-05-03"]),  # the 1st is a Saturday
        ("0 0 9 31W * ?", ["2027-01-29", "2027-03-31"]),  # 31 January is a Sunday
        ("0 0 9 L-3 * ?", ["2027-01-28", "2027-02-25"]),
        ("0 0 9 L-1W 1 ?", ["2027-01-29"]),
        ("0 0 9 1 1 ? 2030/50,2031", ["2030-01-01", "2031-01-01", "2080-01-01"]),
        ("cron(0 9 29 2 ? 2029-2040)", ["2032-02-29", "2036-02-29"]),
    ],
)
def test_years_and_special_days(line, days):
    cron = Cron(line)
    found = ticks(cron, START, len(days))
    assert [tick.isoformat() for tick in found] == [f"{day}T09:00:00+00:00" for day in days]
    assert cron._latest(found[-1].replace(hour=23)) == found[-1]


def test_years_and_special_days_are_explained():
    assert Cron("0 0 9 15W * ? 2030-2035").explain() == (
        "At 09:00, only on the weekday nearest to day 15 of the month, from 2030 to 2035 (UTC)"
    )


def test_a_schedule_ends_after_its_last_year(cron_app):
    cron_app.app.schedule("yearly", cron_app.work, cron="0 0 0 1 6 ? 2030-2031")
    cron_app.fire()
    for year in (2030, 2034, 2035):
        cron_app.run(datetime(year, 6, 1, 0, 0, 1, tzinfo=UTC))

    assert [tick.year for tick in cron_app.ticks] == [2030, 2031]
    cron_app.schedules.pause("yearly")
    cron_app.schedules.resume("yearly")
    status = cron_app.schedules.get("yearly")
    assert (status.state, status.next_run) == ("ended", None)


def test_a_line_whose_years_have_passed_does_not_stop_the_app(cron_app):
    cron = Cron("0 15 10 * * ? 2005")
    assert cron_app.schedules.add("old", cron_app.work, cron=cron).state == "ended"
    with pytest.raises(InvalidCron, match="allows no run after 2027"):
        cron.next(START)


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("0 0 9 ? * 2-6", "in Quartz 1 is Sunday, so the day-of-week field '2-6' is MON-FRI"),
        ("0 0 9 ? * 6#3", "FRI#3"),
        ("*/90 * * * *", "once each hour"),
        ("0 15 10 * * ? 2005", "no more runs"),
    ],
)
def test_a_line_that_may_mean_something_else_has_a_warning(cron_app, line, phrase):
    (warning,) = cron_app.schedules.add("ported", cron_app.work, cron=line).warnings
    assert phrase in warning


@pytest.mark.parametrize("line", ["*/60 * * * *", "0 0 9 * * 1-5", "0 0 9 ? * 0", "0 9 ? * 1"])
def test_a_line_that_cannot_be_quartz_has_no_warning(line):
    assert Cron(line).warnings == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 12 * * ? *", r"AWS.*'cron\(0 12 \* \* \? \*\)'"),
        ("0 9 ? * MON-FRI *", "AWS"),
        ("0 9 1 1 * 2030", "AWS"),
        ("cron(0 9 * * *)", "AWS's cron.* has six fields"),
        ("cron(0 9 ? * 0 *)", "takes 1-7 or SUN-SAT in AWS"),
        ("rate(5 minutes)", "AWS.*every="),
        ("0 0 9 ? * 2-6 *", "Quartz.*MON-FRI"),
        ("H/15 * * * *", "Jenkins"),
        ("0 H(0-7) * * *", "Jenkins"),
        ("0~30 * * * *", "OpenBSD"),
        ("@every 5m", "Kubernetes.*every="),
        ("@reboot", "on_start"),
        ("0 0 9 * * ? 30", "year field '30'"),
        ("0 0 9 32W * ?", "1W to 31W"),
        ("0 0 9 31W 2 ?", "no date matches"),
        ("0 0 9 15W * MON", "must be"),
        ("0 0 0 0 * * * *", "it has 8 fields"),
    ],
)
def test_a_line_without_one_meaning_is_refused_and_its_dialect_is_named(line, message):
    with pytest.raises(InvalidCron, match=message):
        Cron(line)


def test_an_app_factory_can_declare_its_schedules_twice(cron_app):
    def factory():
        @cron_app.app.cron("@daily")
        def nightly(): ...

        cron_app.app.schedule("hourly", nightly, every=3600)

    factory()
    factory()
    assert len(cron_app.schedules.all()) == 2

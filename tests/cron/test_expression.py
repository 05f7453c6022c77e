import json
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tarry._cron.expression import Cron, InvalidCron
from tarry._errors import InvalidArgument

pytestmark = pytest.mark.logic

LINES = Path(__file__).with_name("cron-vectors.jsonl").read_text().splitlines()
VECTORS = [json.loads(line) for line in LINES]
START = datetime(2027, 1, 1, tzinfo=UTC)
SECOND, MINUTE = timedelta(seconds=1), timedelta(minutes=1)


def ticks(cron, after, count):
    found = []
    for _ in range(count):
        after = cron.next(after)
        found.append(after.astimezone(UTC))
    return found


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["id"])
def test_ticks_match_the_vectors(vector):
    cron = Cron(vector["expr"], vector["tz"])
    expected = [datetime.fromisoformat(text) for text in vector["next"]]
    assert ticks(cron, datetime.fromisoformat(vector["after"]), len(expected)) == expected
    assert cron._latest(expected[1]).astimezone(UTC) == expected[1]
    assert cron._latest(expected[1] - SECOND / 2).astimezone(UTC) == expected[0]
    assert cron.explain()[0].isupper()
    assert all(warning.endswith(".") for warning in cron.warnings)


CHANGES = [
    ("America/New_York", "2027-03-14T07:00Z"),
    ("America/New_York", "2027-11-07T06:00Z"),
    ("Europe/Dublin", "2027-03-28T01:00Z"),
    ("Europe/Dublin", "2027-10-31T01:00Z"),
    ("Australia/Lord_Howe", "2027-04-03T15:00Z"),  # by half an hour
    ("Australia/Lord_Howe", "2027-10-02T15:30Z"),
    ("America/Santiago", "2024-04-07T03:00Z"),  # at midnight
    ("America/Santiago", "2024-09-08T04:00Z"),
    ("Antarctica/Troll", "2024-03-31T01:00Z"),  # by two hours
    ("Antarctica/Troll", "2024-10-27T01:00Z"),
    ("Pacific/Chatham", "2024-09-28T14:00Z"),  # at 02:45
]
MINUTES = {"*": range(60), "*/20": [0, 20, 40], "0": [0], "30": [30], "15,45": [15, 45]}
HOURS = {"*": range(24), "*/2": range(0, 24, 2), "1-3": [1, 2, 3]}
HOURS |= {str(hour): [hour] for hour in (0, 1, 2, 3, 23)}


def watch_the_clock(zone, start, second, minute, hour):
    """Debian's rules, by looking at the wall clock once a minute for three days."""
    fixed = "*" not in minute + hour
    latest = (start - MINUTE).astimezone(zone).replace(tzinfo=None)
    for count in range(3 * 1440):
        now = start + count * MINUTE
        wall = now.astimezone(zone).replace(tzinfo=None)
        passed = [latest + (n + 1) * MINUTE for n in range((wall - latest) // MINUTE)]
        latest = max(latest, wall)
        for seen in passed if fixed else [wall]:
            if seen.minute in MINUTES[minute] and seen.hour in HOURS[hour]:
                yield now + second * SECOND if seen == wall else now


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(
    st.sampled_from(CHANGES),
    st.sampled_from([None, 0, 30]),
    st.sampled_from(list(MINUTES)),
    st.sampled_from(list(HOURS)),
    st.lists(st.integers(-3 * 3600, 3 * 3600), max_size=8),
)
def test_ticks_around_a_clock_change_do_not_depend_on_where_the_search_began(
    change, second, minute, hour, offsets
):
    zone, moment = ZoneInfo(change[0]), datetime.fromisoformat(change[1])
    assert moment.astimezone(zone).utcoffset() != (moment - SECOND).astimezone(zone).utcoffset()
    cron = Cron(f"{'' if second is None else second} {minute} {hour} * * *", zone)
    start = moment - timedelta(hours=30)
    expected = sorted(set(watch_the_clock(zone, start, second or 0, minute, hour)))
    for offset in [-1, 0, *offsets]:
        at = moment + offset * SECOND
        assert cron.next(at.astimezone(zone)).astimezone(UTC) == min(t for t in expected if t > at)
        assert cron._latest(at).astimezone(UTC) == max(t for t in expected if t <= at)


@pytest.mark.parametrize("expression", ["30 1 * * *", "30 2 * * *", "15 30 2 * * *"])
def test_a_daily_job_runs_once_on_each_local_day(expression):
    cron = Cron(expression, "America/New_York")
    days = [tick.astimezone(cron.tz).date() for tick in ticks(cron, START, 365)]
    assert days == [date(2027, 1, 1) + timedelta(days=n) for n in range(365)]


def test_a_day_that_the_zone_left_out_is_made_up_once():
    found = ticks(Cron("0 9 * * *", "Pacific/Apia"), datetime(2011, 12, 30, tzinfo=UTC), 2)
    assert found == [datetime(2011, 12, 30, hour, tzinfo=UTC) for hour in (10, 19)]


@pytest.mark.parametrize("expression", ["* * * * * *", "* * * 1 1 *", "0 0 29 2 *"])
def test_the_latest_tick_is_found_without_walking_every_tick(expression, monkeypatch):
    cron, calls, search = Cron(expression), [], Cron._next
    monkeypatch.setattr(Cron, "_next", lambda *args: calls.append(1) or search(*args))
    at = datetime(2027, 7, 1, tzinfo=UTC)
    latest = cron._latest(at)
    assert len(calls) < 80
    assert cron.next(latest - SECOND) == latest <= at < cron.next(latest)


def test_a_tick_is_in_the_zone_of_the_schedule():
    tick = Cron("30 3 * * *", "Asia/Bangkok").next(START)
    assert (tick.hour, tick.minute, tick.tzinfo) == (3, 30, ZoneInfo("Asia/Bangkok"))


@pytest.mark.parametrize("after", [datetime(2027, 1, 1), date(2027, 1, 1), 0])
def test_a_time_without_a_zone_is_refused(after):
    with pytest.raises(InvalidArgument, match="'after' must be a datetime with a time zone"):
        Cron("@daily").next(after)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("  30\t3  * *\u00a0*\n", "30 3 * * *"),
        (" @Hourly ", "0 * * * *"),
        ("@YEARLY", "0 0 1 1 *"),
        ("0 9 1, 15 * *", "0 9 1,15 * *"),
        ("0 9 lw * ?", "0 9 LW * *"),
        ("0 9 * march Monday-friday", "0 9 * 3 1-5"),
        ("0 9 * * fri-sun", "0 9 * * 0,5,6"),
        ("0 9 * * 6-0", "0 9 * * 0,6"),
        ("0 9 * * SUN-SUN", "0 9 * * 7"),
    ],
)
def test_an_expression_means_the_same_however_it_is_typed(typed, clean):
    assert ticks(Cron(typed), START, 8) == ticks(Cron(clean), START, 8)


@pytest.mark.parametrize("tz", ["america/new_york", " AMERICA/New York "])
def test_a_zone_is_found_in_any_letter_case(tz):
    assert Cron("@daily", tz).next(START) == datetime(2027, 1, 1, 5, tzinfo=UTC)


def test_a_cron_shows_and_compares_by_its_expression_and_zone():
    cron = Cron(" 0  0 * * *", UTC)
    assert repr(cron) == "Cron('0 0 * * *', tz='UTC')"
    assert len({cron, Cron("@daily"), Cron("@daily", "Asia/Bangkok")}) == 2


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("", "it has 0 fields"),
        ("@often", "the macros are"),
        ("60 * * * * *", "second field '60'"),
        ("60 * * * *", "minute field '60' is not valid; it takes 0-59"),
        ("0 24 * * *", "hour field '24'"),
        ("0 0 0 * *", "day-of-month field '0' is not valid"),
        ("0 0 30 2 *", "day-of-month field '30' is a day that month 2 never has"),
        ("0 0 31 4,6 *", "day-of-month field '31'"),
        ("0 0 1 13 *", "month field '13'"),
        ("0 0 * * 8", "day-of-week field '8'"),
        ("0 0 * * MON#6", "day-of-week field"),
        ("*/0 * * * *", r"minute field '\*/0' has a step of 0"),
        ("0 0 */31 * 1#3", "no date matches its day-of-month, month and day-of-week"),
        ("* 2 * 3 0#2", "hour field only matches times that America/New_York skips"),
        pytest.param("1," * 600 + "1 * * * *", "longer than 1,000", id="long"),
        (None, "is a str"),
    ],
)
def test_a_wrong_expression_is_refused_naming_the_field(expression, message):
    with pytest.raises(InvalidCron, match=message):
        Cron(expression, "America/New_York")


@pytest.mark.parametrize(
    ("tz", "message"),
    [
        ("Asia/Bankok", "did you mean 'Asia/Bangkok'"),
        ("Bangkok", "did you mean 'Asia/Bangkok'"),
        ("Asia", "not a known time zone"),
        ("+07:00", "not a known time zone"),
        ("", "not a known time zone"),
        (None, "tz must be a name"),
    ],
)
def test_an_unknown_zone_is_refused(tz, message):
    with pytest.raises(InvalidCron, match=message):
        Cron("@daily", tz)


TERMS = ["*", "?", "0", "1", "7", "31", "L", "LW", "SUN", "FEB", "-", "/", ",", "#", "\u00b2"]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.integers(0, 5), st.lists(st.sampled_from(TERMS), min_size=1, max_size=5))
def test_any_field_works_throughout_or_is_refused_as_invalid(position, terms):
    parts = ["0", "0", "0", "*", "*", "*"]
    parts[position] = "".join(terms)
    try:
        cron = Cron(" ".join(parts))
    except InvalidCron:
        return
    assert cron.next(START) > START
    assert cron.explain().endswith("(UTC)")
    assert all(warning.endswith(".") for warning in cron.warnings)


@pytest.mark.parametrize(
    ("expression", "phrases"),
    [
        ("* 1 * * * *", ["60 runs", "'0 1 * * * *'", "'1 * * * * *'"]),
        ("* * 16 * *", ["1,440 runs", "'0 0 16 * *'"]),
        ("* 3 * * *", ["60 runs", "'0 3 * * *'"]),
        ("* * 13 * * 0", ["3,600 runs", "'0 0 13 * * 0'"]),
        ("0 * 1 * *", ["24 hours", "'0 0 1 * *'"]),
        ("*/45 * * * *", ["15 minutes, not 45"]),
        ("0 0 */10 * *", ["1st of each month"]),
        ("0 9 1-7 * MON", ["either", "MON#1"]),
        ("0 9 13 * */2", ["match both"]),
    ],
)
def test_an_expression_that_people_misread_has_a_warning(expression, phrases):
    [warning] = Cron(expression).warnings
    assert [phrase for phrase in phrases if phrase not in warning] == []


@pytest.mark.parametrize(
    "expression",
    ["* * * * *", "* * * * * *", "1 * * * * *", "*/15 * * * *", "* 9-17 * * 1-5", "30 3 * * *"],
)
def test_an_ordinary_expression_has_no_warning(expression):
    assert Cron(expression).warnings == []


def test_an_expression_is_explained_in_words():
    assert Cron("30 3 * * *", "Asia/Bangkok").explain() == "At 03:30 every day (Asia/Bangkok)"
    assert Cron("* 1 * * * *").explain() == "Every second at minute 1 past every hour (UTC)"
    assert Cron("0 0 * * 0").explain() == Cron("0 0 * * 7").explain() == "At 00:00 on Sunday (UTC)"

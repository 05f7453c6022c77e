"""Warnings about valid expressions that often don't mean what their authors think."""

import re
from collections.abc import Iterator
from datetime import datetime

from tarry._cron.fields import CronFields


def expression_warnings(fields: CronFields, has_seconds: bool) -> list[str]:
    return [*_bursts(fields, has_seconds), *_uneven_steps(fields), *_both_days(fields)]


def _bursts(fields: CronFields, has_seconds: bool) -> Iterator[str]:
    """Warn of a * to the left of a fixed value, where the author probably meant 0."""
    from cronsim import CronSim

    def rewritten(**changes: str) -> str:
        return repr(" ".join(fields._replace(**changes)[0 if has_seconds else 1 :]))

    some_days = fields.day != "*" or fields.weekday != "*"
    if fields.second == "*" and fields.minute != "*":
        advice = f"For one run, write {rewritten(second='0')}"
        if fields.minute.isdigit():
            shifted = rewritten(second=fields.minute, minute="*")
            advice += f"; for second {int(fields.minute)} of each minute, {shifted}"
        yield (
            "The first of six fields is the second, so its * makes a burst of 60 runs, "
            f"one a second, in each matching minute. {advice}."
        )
    elif fields.minute == "*" and (fields.hour != "*" or some_days):
        # With a range of hours or days, the author probably wants a run every minute.
        if "-" in (fields.hour if fields.hour != "*" else fields.day + fields.weekday):
            return
        runs = 60 * len(CronSim(fields.text, datetime.min).seconds)
        second = "0" if fields.second == "*" else fields.second
        if fields.hour != "*":
            yield (
                f"The * in the minute field makes {runs:,} runs in each matching hour. "
                f"To run at the start of it, write {rewritten(second=second, minute='0')}."
            )
        else:
            yield (
                f"The * in the minute and hour fields makes {runs * 24:,} runs on each matching "
                f"day. To run at midnight, write {rewritten(second=second, minute='0', hour='0')}."
            )
    elif fields.hour == "*" and fields.minute.isdigit() and fields.day.isdigit():
        yield (
            "The * in the hour field makes a run in each of the 24 hours of the matching day. "
            f"To run in the first only, write {rewritten(hour='0')}."
        )


def _uneven_steps(fields: CronFields) -> Iterator[str]:
    cycles = (
        (fields.second, "second", 60, "minute"),
        (fields.minute, "minute", 60, "hour"),
        (fields.hour, "hour", 24, "day"),
        (fields.month, "month", 12, "year"),
    )
    for text, unit, length, cycle in cycles:
        if (match := re.fullmatch(r"\*/([0-9]+)", text)) and (rest := length % int(match[1])):
            yield (
                f"{text} in the {unit} field starts again each {cycle}, so the last gap is {rest} "
                f"{unit}{'s' if rest > 1 else ''}, not {int(match[1])}. "
                "For even gaps, use a schedule's every=."
            )
    if re.fullmatch(r"\*/[0-9]+", fields.day) and int(fields.day[2:]) > 1:
        yield (
            f"{fields.day} in the day-of-month field starts again on the 1st of each month, "
            "so the gaps are uneven. For even gaps, use a schedule's every=."
        )


def _both_days(fields: CronFields) -> Iterator[str]:
    if fields.day == "*" or fields.weekday == "*":
        return
    if fields.day.startswith("*") or fields.weekday.startswith("*"):
        yield (
            "One of the day-of-month and day-of-week fields starts with *, "
            "so it runs only on days that match both."
        )
    else:
        yield (
            "Both the day-of-month and the day-of-week are set, so it runs on days that match "
            "either one. Celery and Spring need both to match. "
            "For a day such as the first Monday of the month, write * and MON#1."
        )

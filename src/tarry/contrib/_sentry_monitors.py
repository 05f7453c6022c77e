"""Describing a schedule as one of Sentry's cron monitors."""

import hashlib
import math
import re
from typing import Any

from tarry._cron.records import ScheduleRule

_MAX_SLUG = 50


def slug(name: str) -> str:
    """Return the name in the characters that Sentry allows, with a digest if that loses a part."""
    text = re.sub("[^a-z0-9_]+", "-", name.lower()).strip("-")
    if name.isascii() and re.search("[a-z]", text) and len(text) <= _MAX_SLUG:
        return text
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{text[-(_MAX_SLUG - 9) :].strip('-') or 'schedule'}-{digest}"


def monitor_config(rule: ScheduleRule, longest_run: float | None) -> Any:
    """Return None if Sentry cannot describe the schedule. It counts in whole minutes."""
    timing = rule.timing
    config: dict[str, Any] = {}
    if crontab := timing.crontab():
        config = {"schedule": {"type": "crontab", "value": crontab}, "timezone": timing.tz}
    elif timing.every and timing.every % 60 == 0:
        config = {"schedule": {"type": "interval", "value": int(timing.every // 60)}}
        config["schedule"]["unit"] = "minute"
    else:
        return None
    if rule.offset:
        config["checkin_margin"] = math.ceil(rule.offset / 60) + 1
    if longest_run:
        config["max_runtime"] = math.ceil(longest_run / 60) + 1
    return config

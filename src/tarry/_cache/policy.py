"""How long a value is kept, and when it is refreshed."""

import difflib
import math
import random
from collections.abc import Collection, Sequence
from typing import TypedDict

from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument

MAX_VALUE_BYTES = 8 << 20
_MAX_DRAW = 30.0  # -ln(rand) is above this once in 10^13 draws


class CacheOptions(TypedDict, total=False):
    """The options that `App.cached` and `Cache.get_or_load` share, and describe."""

    stale: Duration
    stale_if_error: Duration
    early: float
    jitter: float
    wait: Duration | None
    tags: Sequence[str]
    strict: bool
    shared: bool
    copy: bool


class FunctionOptions(CacheOptions, total=False):
    """The options of `App.cached`, which describes each of them."""

    name: str
    key: str
    ignore: Sequence[str]


class CachePolicy:
    def __init__(self, ttl: Duration, options: CacheOptions, known: Collection[str]) -> None:
        for option in options:
            if option not in known:
                raise InvalidArgument(
                    f"the cache has no option {option!r}{suggestion(option, known)}"
                )
        self.ttl = checks.seconds(ttl, "ttl")
        self.stale = checks.seconds(options.get("stale", 0), "stale")
        self.stale_if_error = checks.seconds(options.get("stale_if_error", 0), "stale_if_error")
        self.grace = max(self.stale, self.stale_if_error)
        self.early = _number(options.get("early", 1.0), "early", 1000)
        self.jitter = _number(options.get("jitter", 0.1), "jitter", 1)
        wait = options.get("wait", 30)
        self.wait = checks.MAX_SECONDS if wait is None else checks.seconds(wait, "wait")
        self.tags = [checks.name(tag, "a tag") for tag in as_list(options.get("tags", ()), "tags")]
        self.strict = bool(options.get("strict"))
        self.shared = bool(options.get("shared"))
        self.copy = bool(options.get("copy", True))
        if self.strict and self.grace:
            raise InvalidArgument(
                "strict=True never serves a stale value: leave out stale and stale_if_error"
            )

    def jittered_ttl(self) -> float:
        return self.ttl * (1 - self.jitter * random.random())

    def should_refresh_early(self, left: float, load_time: float) -> bool:
        """XFetch: whether to refresh a value that expires in `left` seconds."""
        return -load_time * self.early * math.log(1 - random.random()) >= left

    def early_refresh_window(self, load_time: float) -> float:
        """How long before expiry an early refresh first has a real chance."""
        return _MAX_DRAW * load_time * self.early


def as_list(items: Sequence[str], what: str) -> Collection[str]:
    if isinstance(items, str):
        return [items]
    if not isinstance(items, Collection):
        raise InvalidArgument(f"{what} must be a list of text, got {items!r}")
    return items


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _number(value: float, what: str, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= high:
        raise InvalidArgument(f"{what} must be a number from 0 to {high}, got {value!r}")
    return float(value)

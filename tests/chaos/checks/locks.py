"""A lock's tokens only grow, and `lease.held` is false once the next holder has the lock."""

import itertools

from tests.chaos.history import grouped


def _successions(history):
    for lock, holds in grouped(history.events["lock"], lambda e: e["lock"]).items():
        for hold, following in itertools.pairwise(sorted(holds, key=lambda e: e["token"])):
            yield lock, hold, following


def tokens_grow(history):
    for lock, hold, following in _successions(history):
        wrong = hold["token"] == following["token"] or following["time"] < hold["asked"]
        yield wrong and f"lock {lock} gave token {hold['token']} after {following['token']}"


def exclusive(history):
    looks = grouped(history.events["held"], lambda e: (e["lock"], e["token"]))
    for lock, hold, following in _successions(history):
        late = [e for e in looks[lock, hold["token"]] if e["asked"] > following["time"]]
        both = any(e["held"] for e in late)
        yield both and f"lock {lock} was held by {hold['token']} and {following['token']} at once"

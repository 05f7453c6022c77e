"""The app that workers load. It journals each claim and heartbeat, as seen from outside.

From those the checker knows who owned a job at any time, without asking tarry.
"""

import time

from tarry._worker.heartbeat import Heartbeat
from tests.chaos.journal import note
from tests.chaos.work import cache, cron, flows, jobs, limits, locks, takeover  # noqa: F401
from tests.chaos.work.base import app

_store = app._core.store
_claim, _beat = _store.claim, Heartbeat.step


def claim(queue, limit, token, unless):
    asked = time.monotonic()
    if claimed := _claim(queue, limit, token, unless):
        note("claim", asked=asked, token=token, jobs=[job.id for job in claimed])
    return claimed


def beat(heart):
    asked = time.monotonic()
    pause = _beat(heart)
    note("heartbeat", asked=asked, clock=time.time() - time.monotonic())
    return pause


_store.claim, Heartbeat.step = claim, beat

"""The app that workers load. It journals each claim and heartbeat, as seen from outside.

From those the checker knows who owned a job at any time, without asking tarry.
"""

import contextlib
import time

import tarry
from tarry._jobs.features import early_pruning, groups
from tarry._jobs.runtime.successes import SuccessBatch
from tarry._worker.supervisor.heartbeat import Heartbeat
from tests.chaos.history import final_state
from tests.chaos.journal import note
from tests.chaos.work import (  # noqa: F401
    cache,
    cron,
    flows,
    jobs,
    limits,
    locks,
    options,
    sharing,
    takeover,
    workflows,
)
from tests.chaos.work.base import app

_store = app._core.store
_claim, _beat, _prune = _store.claim_many, Heartbeat.step, early_pruning.delete_unneeded
_store_successes, _gather = SuccessBatch.store, groups.gather


def claim(requests, token):
    asked = time.monotonic()
    if claimed := _claim(requests, token):
        note("claim", asked=asked, token=token, jobs=[job.id for job in claimed])
    return claimed


def store_successes(batch, offer=None):
    asked = time.monotonic()
    refused = _store_successes(batch, offer)
    if offer and offer.taken:
        note("claim", asked=asked, token=offer.token, jobs=[job.row.id for job in offer.taken])
    return refused


def gather(engine, leader, token):
    asked = time.monotonic()
    _gather(engine, leader, token)
    note("gather", asked=asked, token=token, jobs=[job.id for job in leader.members[1:]])


def beat(heart):
    asked = time.monotonic()
    pause = _beat(heart)
    note("heartbeat", asked=asked, clock=time.time() - time.monotonic())
    return pause


def prune_early(engine, rows):
    """A full Redis loses succeeded jobs on purpose. Journal them first, so they are checked too."""
    has_tags = any(row.task == "rated" for row in rows)
    tagged = {status.id for status in app.jobs(tag="rated")} if has_tags else ()
    for row in rows:
        with contextlib.suppress(tarry.JobNotFound):  # another worker has pruned it
            if (status := app.job(row.id).status()).state == "succeeded":
                lines = (
                    [line.message for line in app.job(row.id).logs()] if row.id in tagged else []
                )
                if lines:  # another worker may have pruned them just now, and has then noted them
                    note("tagged", job=row.id, log=lines)
                note("stored", **final_state(status))
    return _prune(engine, rows)


_store.claim_many, Heartbeat.step, early_pruning.delete_unneeded = claim, beat, prune_early
SuccessBatch.store, groups.gather = store_successes, gather

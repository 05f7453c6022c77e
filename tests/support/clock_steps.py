"""Stepping the clock of a store in memory, and adding a later release's field to its records."""

import json

from tarry._core.paging import records
from tarry._stores.contract import JOBS_CHANNEL

HOUR = 3600


def step_clock(app, seconds):
    """Unlike `tarry.testing.Clock`, this can go back."""
    app._core.store.dialect.clock_offset += seconds
    app._core.store.publish(JOBS_CHANNEL)


def stored(app, prefix):
    return {it.key: json.loads(it.value) for it in records(app._core.store, prefix)}


def edit_records(app, prefix, edit):
    """Replace each JSON record under `prefix` by what `edit` makes of it."""
    expiries = {it.key: it.expires for it in records(app._core.store, prefix)}
    assert expiries, prefix

    def decide(tx):
        for key, expires in expiries.items():
            tx.put(key, json.dumps(edit(json.loads(tx.records[key]))).encode(), expires)

    app._core.store.transact(decide, records=expiries)

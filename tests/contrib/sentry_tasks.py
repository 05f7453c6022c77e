"""An app whose Sentry events reach the journal only when the SDK is flushed."""

import os
import time

import sentry_sdk
from sentry_sdk.transport import Transport

import tarry
from tarry.contrib.sentry import instrument
from tests.support.cluster import note


class QueuedUntilFlush(Transport):
    def __init__(self, options):
        super().__init__(options)
        self._events = []

    def capture_envelope(self, envelope):
        self._events += filter(None, [envelope.get_event()])

    def flush(self, timeout, callback=None):
        while self._events:
            event = self._events.pop()
            error = event["exception"]["values"][-1]["type"]
            note("sentry", error=error, task=event["tags"]["tarry.task"])


sentry_sdk.init("http://key@sentry.invalid/1", transport=QueuedUntilFlush)
app = tarry.App(task_defaults={"attempts": 2, "backoff": 0})
instrument(app)


@app.task(name="broken")
def broken():
    raise ValueError


@app.task(name="slow", timeout=0.2)
def slow():
    time.sleep(60)


@app.task(name="crash", on_crash="fail")
def crash():
    os._exit(9)

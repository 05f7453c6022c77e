"""The app of the replicas. Its one schedule's options come from $SCHEDULE."""

import json
import os

import tarry
from tests.support.cluster import note, wait_at

app = tarry.App()


@app.task(name="beat", keep=0)
def beat() -> None:
    run = tarry.current()
    note("tick", tick=run.tick.timestamp(), job=run.id)


@app.task(name="block")
def block() -> None:
    note("blocking")
    wait_at("go")


@app.on_alert
def page(alert: tarry.Alert) -> None:
    note("alert", kind=alert.kind, subject=alert.subject, job=tarry.current().id)


app.schedule("beat", beat, **json.loads(os.environ["SCHEDULE"]))

"""The app that worker processes load. $TEST_STOP_AFTER makes its intake stop at one step."""

import os

import tarry
from tarry._brokers.importer import MessageImporter
from tarry._brokers.intake import Intake
from tests.support.cluster import note, wait_at

app = tarry.App(broker=os.environ["TEST_BROKER"])


@app.task(name="echo", via="broker", keep=0)
def echo(number: int, padding: str = "") -> int:
    note("ran", number=number)
    return number


def stop_after(step):
    store, take, stored = MessageImporter.store, Intake._move_batch, []

    def reached(this):
        if this == step:
            note("stopped", stored=len(stored))
            wait_at("never")

    def storing(self, messages):
        if not messages:
            return []
        reached("receive")
        stored.extend(jobs := store(self, messages))
        reached("insert")
        return jobs

    def taking(self):
        pause = take(self)
        if stored:
            reached("acknowledge")
        return pause

    MessageImporter.store, Intake._move_batch = storing, taking


if step := os.environ.get("TEST_STOP_AFTER"):
    stop_after(step)

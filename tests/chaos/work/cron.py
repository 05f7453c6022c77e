"""A schedule that wants a job for every second."""

import tarry
from tests.chaos.work.base import app, running, task


@task()
def tick() -> str:
    with running(tick=tarry.current().tick.timestamp()) as name:
        return name


app.schedule("tick", tick.prepare(), cron="* * * * * *", catch_up="all", overlap=True)

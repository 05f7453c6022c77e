"""The project as `tarry worker` loads it. $TEST_SETTINGS has more settings, as JSON."""

import json
import os
from datetime import timedelta

from celery import schedules, signals
from celery.worker.control import inspect_command

from tarry.contrib.celery import app_of
from tests.contrib.celery.project import build
from tests.support.cluster import note


class EveryMoment(schedules.BaseSchedule):
    """A schedule that decides for itself, as `solar` does."""

    def is_due(self, last_run_at):
        left = (last_run_at + timedelta(seconds=0.3) - self.now()).total_seconds()
        return schedules.schedstate(left <= 0, 0.3 if left <= 0 else left)


settings = json.loads(os.environ.get("TEST_SETTINGS", "{}"))
if settings.pop("beat", False):
    settings["beat_schedule"] = {
        "often": {"task": "total", "schedule": 0.3, "args": [[1]]},
        "custom": {"task": "total", "schedule": EveryMoment(), "args": [[2]]},
    }
app = build(os.environ["TARRY_URL"], os.environ["TARRY_NAMESPACE"], **settings)


@app_of(app).task(name="native", queue="ported")
def native(number: int) -> str:
    return app.tasks["add"].delay(number, 1).id


@inspect_command()
def beds(state, ward):
    return {"ward": ward, "app": state.app.main}


def noting(name):
    def receive(sender=None, task_id=None, request=None, **details):
        flags = {flag: details[flag] for flag in ("terminated", "expired") if flag in details}
        note(name, id=task_id or getattr(request, "id", None), **flags)

    getattr(signals, name).connect(receive, weak=False)


for name in [
    "celeryd_init",
    "worker_init",
    "worker_process_init",
    "worker_ready",
    "worker_shutting_down",
    "worker_process_shutdown",
    "worker_shutdown",
    "after_setup_logger",
    "task_received",
    "task_prerun",
    "task_retry",
    "task_failure",
    "task_revoked",
]:
    noting(name)

"""The pages of tasks."""

import msgspec

from tarry._app import App
from tarry._core import checks
from tarry._jobs.api.task_list import task_statuses
from tarry._jobs.features import catalog
from tarry._jobs.state.queues import find_jobs, job_filter
from tarry.web._charts import WINDOWS, Minutes, charts
from tarry.web._rendering import Page
from tarry.web._routes import Routes

ROUTES = Routes()

_MOST_TASKS = 200
_LATEST_JOBS = 10


class WindowQuery(msgspec.Struct):
    minutes: Minutes = 60


class TaskQuery(WindowQuery):
    q: str = ""


@ROUTES.get("/tasks")
def tasks(app: App, query: TaskQuery) -> Page:
    every, word = task_statuses(app._engine, 60 * query.minutes), query.q.strip().casefold()
    shown = [task for task in every if word in task.name.casefold()]
    shown.sort(key=lambda t: (-t.stats.failed, -t.stats.succeeded) if t.stats else (0, 0))
    return Page(
        "tasks", window=query, windows=WINDOWS, tasks=shown, total=len(every), most=_MOST_TASKS
    )


@ROUTES.get("/tasks/{name:path}")
def task(app: App, name: str, query: WindowQuery) -> Page:
    engine, name = app._engine, checks.name(name, "a task's name")
    facts = catalog.read(engine, [name]).get(name)
    return Page(
        "task",
        now=app._core.store.now(),
        name=name,
        facts=facts,
        window=query,
        windows=WINDOWS,
        charts=charts(app.history(60 * query.minutes, task=name), None, of_task=True),
        latest=find_jobs(engine, job_filter(None, None, name, None), _LATEST_JOBS),
        schedules=[schedule.name for schedule in app.schedules.all() if schedule.task == name],
    )

"""Django: add "tarry.contrib.django" to INSTALLED_APPS, and import `app` from here."""

from typing import TYPE_CHECKING

from tarry._app import App
from tarry.contrib.django._connections import enqueue_after_commit
from tarry.contrib.django._dashboard import dashboard
from tarry.contrib.django._setup import project_app
from tarry.contrib.django._user import CarryUserMiddleware, acurrent_user, current_user
from tarry.contrib.django._views import job_download, job_events, job_status

__all__ = [
    "CarryUserMiddleware",
    "acurrent_user",
    "app",
    "current_user",
    "dashboard",
    "enqueue_after_commit",
    "job_download",
    "job_events",
    "job_status",
]

app: App
"""The project's `tarry.App`. It is made from `settings.TARRY` on first use."""

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "app":
            return project_app()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

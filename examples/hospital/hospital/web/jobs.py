"""Showing jobs to staff. The page keeps no job in mind: it asks the store for the lists."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Response

import tarry
from hospital.core import app
from hospital.errors import Outage, Refused
from hospital.settings import ZONE
from hospital.web.auth import Me
from tarry.contrib.asgi import job_download, job_events, job_status

router = APIRouter(prefix="/jobs")

_FOR_STAFF = (Outage.__name__, Refused.__name__, tarry.ConfigError.__name__)


@dataclass(frozen=True)
class Shown:
    """A job as staff see it."""

    id: str
    at: datetime
    state: str
    progress: tarry.Progress | None
    problem: str | None  # why it has failed, or why it has to be tried again


def shown(job: tarry.JobStatus) -> Shown:
    problem = None
    if job.errors and job.state not in ("succeeded", "cancelled"):
        error = job.errors[-1]
        unexpected = f"There was an unexpected error. An admin can look up job {job.id}."
        problem = error.message if error.type in _FOR_STAFF else unexpected
    at = job.enqueued_at.astimezone(ZoneInfo(ZONE)).replace(tzinfo=None)
    return Shown(job.id, at, job.state, job.progress, problem)


def latest(jobs: Iterable[tarry.JobStatus], count: int = 20) -> list[tarry.JobStatus]:
    return list(islice(jobs, count))


def accepted(job: tarry.Job[Any]) -> dict[str, Any]:
    """The body of a 202."""
    return {"id": job.id, "url": f"/jobs/{job.id}", "duplicate": job.duplicate}


# A job's owner can follow it at the URL of its 202. To anyone else it doesn't exist.
@router.get("/{id}")
async def status(id: str, user: Me) -> Response:
    return await job_status(app, id, owner=user.id, show_result=True)


@router.get("/{id}/events")
async def events(id: str, user: Me) -> Response:
    return await job_events(app, id, owner=user.id, show_result=True)


@router.get("/{id}/file")
async def download(id: str, user: Me) -> Response:
    return await job_download(app, id, owner=user.id)

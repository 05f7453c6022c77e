"""The tarry app, the database, and what every job inherits from its request."""

from contextvars import ContextVar
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy.orm import Session, sessionmaker

import tarry
from hospital import settings
from hospital.errors import Outage
from hospital.models import Base, User, connect
from tarry.contrib.sqlalchemy import enqueue_after_commit, reference_models

WEEK = 7 * 86400

app = tarry.App(settings.STORE_URL, encryption_keys=settings.ENCRYPTION_KEYS)
sessions = sessionmaker(connect(settings.DATABASE_URL), expire_on_commit=False)

# A model given to a task is stored as its id, and loaded afresh when the job runs.
get_db = reference_models(app, Base, sessions)

# Set for each request, and again in each job that the request enqueues.
current_user: ContextVar[User] = ContextVar("current_user")
app.carry(current_user, User)


def commit(db: Session, *calls: tarry.Call[Any], outdates: str | None = None) -> None:
    """Commit a change, enqueue its jobs, and invalidate the cache tag that it makes wrong.

    Your own application needs only one of the two branches.
    """
    if settings.ONE_DATABASE:  # all or nothing
        app.enqueue_many(calls, connection=db)
        if outdates:
            app.cache.invalidate_tag(outdates, connection=db)
        db.commit()
    else:  # a crash just after the commit loses the jobs and the invalidation
        enqueue_after_commit(db, *calls)
        try:
            db.commit()
            if outdates:
                app.cache.invalidate_tag(outdates)
        except tarry.StoreUnavailable as error:
            lost = "no email will be sent, and lists" if calls else "lists"
            raise Outage(f"This was saved. But {lost} may be out of date for a while.") from error


def commit_step(db: Session, result: object) -> None:
    """Commit a step's effects. In one database, the step ends with them, so they happen once."""
    if settings.ONE_DATABASE:
        db.flush()
        tarry.current().complete_step(connection=db, result=result)
    db.commit()


def now() -> datetime:
    """The hospital's local time, which is what its tables hold."""
    return datetime.now(ZoneInfo(settings.ZONE)).replace(tzinfo=None)


def today() -> date:
    return now().date()

"""Two cached queries: one that may be a little old, and one that may not."""

import logging
from dataclasses import dataclass

from sqlalchemy import func, select

from hospital.core import app, sessions
from hospital.models import Appointment, Delegate, Doctor, User

log = logging.getLogger(__name__)

ROLES = {
    "clerk": {"book", "export"},
    "admin": {"book", "export", "bank", "admin"},
}


@dataclass(frozen=True)
class ListedDoctor:
    id: int
    name: str
    specialty: str
    version: int
    appointments: int


# After five minutes, callers get the old list at once while one of them refreshes it.
# Without shared=True, the carried user would give each user an entry of their own.
@app.cached(ttl=300, stale=3600, tags=["doctors:{branch}"], shared=True)
def doctors(branch: str) -> list[ListedDoctor]:
    log.info("Querying the doctors of %s", branch)
    booked = select(func.count()).where(Appointment.doctor_id == Doctor.id).scalar_subquery()
    query = select(Doctor.id, Doctor.name, Doctor.specialty, Doctor.version, booked)
    with sessions() as db:
        rows = db.execute(query.where(Doctor.branch == branch).order_by(Doctor.id))
        return [ListedDoctor(*row) for row in rows]


# strict: a right that is taken away is gone on every replica by the next request.
@app.cached(ttl=600, strict=True, tags=["permissions"], shared=True)
def permissions(user_id: int) -> list[str]:
    own = select(User.role).where(User.id == user_id)
    delegated = select(Delegate.role).where(Delegate.user_id == user_id)
    with sessions() as db:
        return sorted({right for role in db.scalars(own.union(delegated)) for right in ROLES[role]})

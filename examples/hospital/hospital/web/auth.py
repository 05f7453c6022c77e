"""Who is asking, and what they may do. Tokens stand in for your own sign-in."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from pydantic import BaseModel
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from hospital.core import commit, current_user, sessions, today
from hospital.lookups import permissions
from hospital.models import Delegate, User, hash_token
from hospital.web.fields import Day, Id
from tarry.contrib.asgi import carry

router = APIRouter()

_COOKIE = "hospital_token"


def _session() -> Iterator[Session]:
    with sessions() as db:
        yield db


def _token(request: Request) -> str:
    if header := request.headers.get("authorization"):
        return header.removeprefix("Bearer ")
    # A browser sends the cookie whichever page asks, so another page may only link here.
    ours = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    return request.cookies.get(_COOKIE, "") if ours or request.method == "GET" else ""


def _find_user(request: Request) -> User | None:
    with sessions() as db:
        return db.scalar(select(User).filter_by(token_hash=hash_token(_token(request))))


def _signed_in(request: Request) -> User:
    user = _find_user(request)
    # All tabs share the cookie. So a page names its user, and never acts as a later one.
    if user and request.headers.get("x-user", str(user.id)) == str(user.id):
        return user
    why = "Someone else has signed in with this browser." if user else "You are not signed in."
    raise HTTPException(401, why, {"WWW-Authenticate": "Bearer"})


Db = Annotated[Session, Depends(_session, scope="function")]
Me = Annotated[User, Depends(carry(current_user, _signed_in))]


def needs(right: str) -> Any:
    def check(user: Me) -> None:
        if right not in permissions(user.id):
            raise HTTPException(403, "You do not have the right to do this.")

    return Depends(check)


def dashboard_role(request: Request) -> tuple[Literal["write"], str] | None:
    user = _find_user(request)
    return ("write", user.email) if user and "admin" in permissions(user.id) else None


@router.post("/session")
def sign_in(user: Me, request: Request, response: Response) -> dict[str, Any]:
    """Keep the token in a cookie, so that a reload, a new tab and the dashboard have it too."""
    secure = request.url.scheme == "https"
    response.set_cookie(_COOKIE, _token(request), httponly=True, samesite="strict", secure=secure)
    rights = permissions(user.id)
    return {
        "id": user.id,
        "name": user.name,
        "branch": user.branch,
        "rights": rights,
        "today": today(),
    }


@router.delete("/session", status_code=204)
def sign_out(user: Me, response: Response) -> None:
    response.delete_cookie(_COOKIE)


class Delegation(BaseModel):
    user_id: Id
    last_day: Day


@router.post("/delegates", status_code=204, dependencies=[needs("admin")])
def delegate(body: Delegation, db: Db) -> None:
    """Make a user an admin until the night after `last_day`."""
    if not db.get(User, body.user_id):
        raise HTTPException(404, "There is no such user.")
    db.add(Delegate(user_id=body.user_id, role="admin", last_day=body.last_day))
    commit(db, outdates="permissions")


@router.delete("/delegates/{user_id}", status_code=204, dependencies=[needs("admin")])
def revoke(user_id: Id, db: Db) -> None:
    db.execute(delete(Delegate).filter_by(user_id=user_id))
    commit(db, outdates="permissions")

"""A client for the central API, which limits our rate, is sometimes down, and expires tokens."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Any, Literal, get_args

import httpx
from sqlalchemy import select
from sqlalchemy.orm import Session

import tarry
from hospital import settings
from hospital.core import WEEK, app, get_db, now, today
from hospital.errors import Outage
from hospital.models import Appointment

Topic = Literal["insurance", "referral"]
TOPICS: tuple[Topic, ...] = get_args(Topic)

PATIENCE = 3.0  # seconds that a user waits for a current answer
log = logging.getLogger(__name__)
_tls = cache(httpx.create_ssl_context)  # slow to make, so every client shares one


class TokenExpired(Outage):
    pass


@dataclass(frozen=True)
class Answer:
    value: str | None
    at: datetime
    current: bool = True


breaker = app.breaker("central", failures=5, window=60, reset=10, on=Outage)
# A rate counts jobs. So each lookup is a job, and both tasks below share this rate by its name.
rate = tarry.Rate(10, 1, name="central")


async def _request(method: str, path: str, **options: Any) -> dict[str, Any]:
    """Give the API's own answer. A gateway's page, a redirect or a refusal is an outage."""
    base = settings.required("HOSPITAL_CENTRAL_URL")
    try:
        # httpx's own timeout is for each read, so it would not end an answer that trickles in.
        async with asyncio.timeout(PATIENCE), httpx.AsyncClient(verify=_tls()) as client:
            response = await client.request(method, base.rstrip("/") + path, **options)
    except (httpx.HTTPError, TimeoutError) as error:
        raise Outage(f"The central API does not answer ({type(error).__name__}).") from error
    body = None
    with suppress(ValueError):
        body = response.json()
    match response.status_code, body:
        case 200, dict(answer):
            return answer
        case 404, {"error": "no such patient"}:
            return {"value": None}
        case 401, _ if "headers" in options:
            raise TokenExpired("The central API refuses our token.")
    raise Outage(f"The central API gave no usable answer (HTTP {response.status_code}).")


@app.cached(ttl=3600, shared=True)  # one token for all replicas, fetched by one of them
async def token() -> str:
    secret = settings.required("HOSPITAL_CENTRAL_SECRET")
    match await _request("POST", "/token", json={"secret": secret}):
        case {"token": str(text)}:
            return text
    raise Outage("The central API gave no token.")


@breaker
@tarry.retrying(on=TokenExpired, attempts=4, backoff=0, before_retry=token.ainvalidate)
async def _fetch(topic: Topic, patient: int) -> Answer:
    headers = {"Authorization": f"Bearer {await token()}"}
    match await _request("GET", f"/patients/{patient}/{topic}", headers=headers):
        case {"value": str() | None as value}:
            answer, key = Answer(value, now()), f"central:{topic}:{patient}"
            await app.cache.aset(key, answer, ttl=WEEK, type=Answer, shared=True)
            return answer
    raise Outage("The central API's answer has no value.")


# A user waits for this one. It goes first, and is dropped if it cannot start in time.
@app.task(queue="central", rate=rate, priority=50, expires=PATIENCE, attempts=1, keep=60)
async def look_up(topic: Topic, patient: int) -> Answer | None:
    try:
        return await _fetch(topic, patient)
    except (Outage, tarry.CircuitOpen) as error:  # a failed job would call for an operator
        log.warning("%s", error)
        return None


# Nobody waits for this one. It is retried, and it waits while the breaker is open.
@app.task(queue="central", rate=rate, breaker=breaker, expires=12 * 3600)
async def refresh(topic: Topic, patient: int) -> None:
    await _fetch(topic, patient)


@app.cron("0 20 * * *", tz=settings.ZONE)
def refresh_tomorrows_patients(db: Session = tarry.Depends(get_db)) -> None:
    """So that each of them has a last known value, if the API is down when they arrive."""
    query = select(Appointment.patient_number).filter_by(day=today() + timedelta(1)).distinct()
    patients = filter(None, db.scalars(query))
    app.enqueue_many([refresh.prepare(topic, patient) for patient in patients for topic in TOPICS])


async def _last_known(topic: Topic, patient: int) -> Answer | None:
    known: Answer | None = await app.cache.aget(
        f"central:{topic}:{patient}", type=Answer, shared=True
    )
    return replace(known, current=False) if known else None


# Only a quick failure is tried again. Each try is a new job, so the rate counts it.
@tarry.retrying(on=(Outage, tarry.TarryError), attempts=2, within=1, fallback=_last_known)
async def _ask(topic: Topic, patient: int) -> Answer | None:
    if await breaker.astate() != "open":
        job = await look_up.aenqueue(topic, patient)
        if answer := await job.aresult(timeout=PATIENCE):
            return answer
    raise Outage


async def coverage(patient: int) -> dict[Topic, Answer | None]:
    """Neither lookup needs the other, so they run at once. None means that nothing is known."""
    answers = await asyncio.gather(*(_ask(topic, patient) for topic in TOPICS))
    if not any(answers):
        raise Outage("The central API gave no answer, and we have no earlier one for this patient.")
    return dict(zip(TOPICS, answers, strict=True))

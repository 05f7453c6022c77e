"""A client for the central API, which is sometimes down and whose tokens expire."""

import asyncio
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import httpx

import tarry
from hospital import settings
from hospital.core import app

Topic = Literal["insurance", "referral"]

_LAST_KNOWN_FOR = 7 * 86400
_tls = cache(httpx.create_ssl_context)  # slow to make, so every client shares one


class TokenExpired(Exception):
    pass


class Unavailable(Exception):
    """No answer, or a 5xx. A 4xx is our own mistake, and says nothing of the API's health."""


@dataclass(frozen=True)
class Answer:
    value: str | None
    current: bool = True


breaker = app.breaker("central", failures=5, window=60, reset=10, on=Unavailable)


async def _request(method: str, path: str, **options: Any) -> httpx.Response:
    base = settings.required("HOSPITAL_CENTRAL_URL")
    try:
        async with httpx.AsyncClient(base_url=base, timeout=5, verify=_tls()) as client:
            response = await client.request(method, path, **options)
    except httpx.TransportError as error:
        raise Unavailable(type(error).__name__) from error
    if response.is_server_error:
        raise Unavailable(f"HTTP {response.status_code}")
    return response


@app.cached(ttl=3600, shared=True)  # one token for all replicas, fetched by one of them
async def token() -> str:
    secret = settings.required("HOSPITAL_CENTRAL_SECRET")
    response = await _request("POST", "/token", json={"secret": secret})
    return str(response.raise_for_status().json()["token"])


async def _last_known(topic: Topic, patient: int) -> Answer:
    known: Answer | None = await app.cache.aget(
        f"central:{topic}:{patient}", type=Answer, shared=True
    )
    if known is None:
        raise Unavailable("no answer is known")
    return replace(known, current=False)


# From the inside out: a fresh token, the breaker, then retries and the last known value.
@tarry.retrying(on=Unavailable, attempts=3, fallback=_last_known)
@breaker
@tarry.retrying(on=TokenExpired, attempts=4, backoff=0, before_retry=token.ainvalidate)
async def look_up(topic: Topic, patient: int) -> Answer:
    headers = {"Authorization": f"Bearer {await token()}"}
    response = await _request("GET", f"/patients/{patient}/{topic}", headers=headers)
    if response.status_code == 401:
        raise TokenExpired
    if response.status_code == 404:
        answer = Answer(None)
    else:
        answer = Answer(response.raise_for_status().json()["value"])
    key = f"central:{topic}:{patient}"
    await app.cache.aset(key, answer, ttl=_LAST_KNOWN_FOR, type=Answer, shared=True)
    return answer


async def coverage(patient: int) -> dict[Topic, Answer]:
    """Neither lookup needs the other, so they run at once."""
    insurance, referral = await asyncio.gather(
        look_up("insurance", patient), look_up("referral", patient)
    )
    return {"insurance": insurance, "referral": referral}

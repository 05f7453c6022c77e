"""The web application: `uvicorn hospital.web:api`."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import fontpkg
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

import tarry.web
from hospital.errors import Conflict, Outage
from hospital.tasks import app
from hospital.web import auth, bank, clinic, exports, jobs


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s: %(message)s")
    yield
    await app.aclose()


api = FastAPI(title="Sample Hospital", lifespan=lifespan)
for part in (auth, clinic, exports, bank, jobs):
    api.include_router(part.router)
api.mount("/tarry", tarry.web.asgi(app, auth=auth.dashboard_role))
api.mount("/fonts", StaticFiles(directory=fontpkg.path("Sarabun").parent))
api.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))


@api.exception_handler(RequestValidationError)
def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
    """Unlike FastAPI's own answer, this does not repeat the input, which may be a password."""
    detail = [
        {"loc": e["loc"], "msg": e["msg"].removeprefix("Value error, ")} for e in error.errors()
    ]
    return JSONResponse({"detail": detail}, 422)


@api.exception_handler(Conflict)
@api.exception_handler(Outage)
def explained(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 409 if isinstance(error, Conflict) else 503)


@api.exception_handler(tarry.StoreUnavailable)
@api.exception_handler(tarry.LockTimeout)  # another request's load of a cached value is stuck
def unavailable(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "A system that this needs is down. Try again soon."}, 503)


@api.exception_handler(Exception)  # the server still logs it
def unexpected(request: Request, error: Exception) -> JSONResponse:
    detail = "The server had an unexpected error. Try again soon."
    return JSONResponse({"detail": detail}, 500, {"Connection": "close"})  # as uvicorn then does

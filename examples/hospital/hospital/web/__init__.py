"""The web application: `uvicorn hospital.web:api`."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import fontpkg
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

import tarry.web
from hospital.booking import Conflict
from hospital.central import TokenExpired, Unavailable
from hospital.tasks import app
from hospital.web import auth, clinic, jobs


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s: %(message)s")
    yield
    await app.aclose()


api = FastAPI(title="Sample Hospital", lifespan=lifespan)
api.include_router(auth.router)
api.include_router(clinic.router)
api.include_router(jobs.router)
api.mount("/tarry", tarry.web.asgi(app, auth=auth.dashboard_role))
api.mount("/fonts", StaticFiles(directory=fontpkg.path("Sarabun").parent))
api.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))


@api.exception_handler(Conflict)
def conflict(request: Request, error: Conflict) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 409)


@api.exception_handler(Unavailable)
@api.exception_handler(TokenExpired)
@api.exception_handler(tarry.StoreUnavailable)
@api.exception_handler(tarry.LockTimeout)  # another request's load of a cached value is stuck
def unavailable(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "A system that this needs is down. Try again soon."}, 503)

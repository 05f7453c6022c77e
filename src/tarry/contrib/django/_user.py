"""Carrying the request's user into jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.contrib import auth

from tarry._core.carried import UNSET, Carried
from tarry._errors import ConfigError

# In a job, the user's key. In a view, the request, since a view may log someone in or out.
_user: ContextVar[Any] = ContextVar("django.user")


def carry(carried: Carried) -> None:
    carried.add(_user, str, keyed=True, source=_key)


def _key(_: str | None) -> Any:
    if isinstance(key := _user.get(None), str):
        return key
    user = current_user()
    return UNSET if user is None or user.pk is None else str(user.pk)


def current_user() -> Any:
    """The user of this request, or of the one that enqueued this job. None if there is none."""
    source = _user.get(None)
    if isinstance(source, str):
        return auth.get_user_model()._default_manager.filter(pk=source).first()
    return user_of(source)


async def acurrent_user() -> Any:
    """`current_user`, for async code."""
    return await sync_to_async(current_user)()


def user_of(request: Any) -> Any:
    user = getattr(request, "user", None)
    return user if getattr(user, "is_authenticated", False) else None


class CarryUserMiddleware:
    """Makes `current_user()` work in each request, and in the jobs that it enqueues."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self._get_response = get_response
        if iscoroutinefunction(get_response):
            markcoroutinefunction(self)

    def __call__(self, request: Any) -> Any:
        if iscoroutinefunction(self):
            return self._acall(request)
        with _serving(request):
            user_of(request)  # loaded now: an async view's enqueue could not make the query
            return self._get_response(request)

    async def _acall(self, request: Any) -> Any:
        with _serving(request):
            await sync_to_async(user_of)(request)
            return await self._get_response(request)


@contextmanager
def _serving(request: Any) -> Iterator[None]:
    if not hasattr(request, "user"):
        raise ConfigError("in MIDDLEWARE, put CarryUserMiddleware after AuthenticationMiddleware")
    token = _user.set(request)
    try:
        yield
    finally:
        _user.reset(token)

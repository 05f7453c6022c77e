"""Carrying the request's user into jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.contrib import auth

from tarry._core.carried import UNSET, Carried
from tarry._errors import ConfigError

# In a job this holds the user's key. In a view it holds the request, because a view may log
# someone in or out.
_user: ContextVar[Any] = ContextVar("django.user")


def carry(carried: Carried) -> None:
    carried.add(_user, str, keyed=True, source=_key)


def _key(*_: str | None) -> Any:
    if isinstance(key := _user.get(None), str):
        return key
    user = current_user()
    return UNSET if user is None or user.pk is None else str(user.pk)


def current_user() -> Any:
    """Return the user of this request, or of the request that enqueued this job.

    This needs `CarryUserMiddleware`. In a job, each call makes one query.

    Returns:
        The user. It is None if the user is anonymous or has been deleted, or if there was no
        request.
    """
    source = _user.get(None)
    if isinstance(source, str):
        return auth.get_user_model()._default_manager.filter(pk=source).first()
    return user_of(source)


async def acurrent_user() -> Any:
    """Return the user of this request, or of the request that enqueued this job.

    This is the async form of `current_user`. It returns None if there is no such user.
    """
    return await sync_to_async(current_user)()


def user_of(request: Any) -> Any:
    user = getattr(request, "user", None)
    return user if getattr(user, "is_authenticated", False) else None


class CarryUserMiddleware:
    """Middleware that makes `current_user()` work in a request and in the jobs that it enqueues.

    Put it in `MIDDLEWARE` after `AuthenticationMiddleware`. It loads the user on every request.

    Args:
        get_response: The next handler, which Django passes in.
    """

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self._get_response = get_response
        if iscoroutinefunction(get_response):
            markcoroutinefunction(self)

    def __call__(self, request: Any) -> Any:
        """Serve one request. Raises `ConfigError` if `AuthenticationMiddleware` has not run."""
        if iscoroutinefunction(self):
            return self._acall(request)
        with _serving(request):
            user_of(request)  # load it now, because an async view cannot query during an enqueue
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

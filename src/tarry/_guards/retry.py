"""Retrying a call in the calling thread or task. Jobs have their own, durable retries."""

import functools
import inspect
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any, TypeVar, cast

from tarry._core import callables, checks
from tarry._core.checks import Duration
from tarry._errors import CircuitOpen, ConfigError
from tarry._guards import rules

log = logging.getLogger("tarry")

F = TypeVar("F", bound=Callable[..., Any])


def _default_backoff(attempt: int) -> float:
    return min(0.1 * 2.0 ** min(attempt - 1, 10), 5) * random.uniform(0.5, 1)


def retrying(
    *,
    on: rules.Errors | rules.Matcher,
    attempts: int = 3,
    backoff: rules.Backoff | None = None,
    within: Duration | None = None,
    before_retry: Callable[[], object] | Callable[[Any], object] | None = None,
    fallback: Callable[..., object] | None = None,
) -> Callable[[F], F]:
    """Decorate any sync or async callable, so that it is called again when it raises.

    It waits in the calling thread or task, and needs no app. After the last attempt, the error is
    raised unchanged. `CircuitOpen` is never retried.

    Args:
        on: The errors to retry: a class, several, or a function of the error.
        attempts: The number of calls in total.
        backoff: The wait after a failure: a duration, a list, or a function of the attempt.
            The default doubles from 0.1 s to 5 s, with jitter.
        within: No retry starts later than this after the first attempt.
        before_retry: Called before each retry, with the error if it needs an argument.
        fallback: Gives the result when no attempts are left or a breaker is open. It is called
            with the call's own arguments.

    Raises:
        InvalidArgument: An argument has a wrong type or value.
        ConfigError: The function is a generator, or is sync while a callback is async.

    Example:
        @tarry.retrying(on=OSError, attempts=3, fallback=lambda user: "unknown")
        def fetch_name(user: int) -> str: ...
    """
    policy = _RetryPolicy(on, attempts, backoff, within, before_retry, fallback)

    def decorate(function: F) -> F:
        wrap = _wrap_async if rules.is_async(function, "retrying") else _wrap_sync
        return cast(F, functools.wraps(function)(wrap(function, policy)))

    return decorate


class _RetryPolicy:
    def __init__(
        self,
        on: rules.Errors | rules.Matcher,
        attempts: int,
        backoff: rules.Backoff | None,
        within: Duration | None,
        before_retry: Callable[..., object] | None,
        fallback: Callable[..., object] | None,
    ) -> None:
        self._is_failure = rules.failures(on)
        self._attempts = checks.whole(attempts, "attempts", 1)
        self._waits = _default_backoff if backoff is None else rules.waits(backoff)
        self._within = math.inf if within is None else checks.seconds(within, "within", zero=False)
        hooks = {"before_retry": before_retry, "fallback": fallback}
        self.async_hooks = [n for n, h in hooks.items() if h is not None and rules.is_async(h, n)]
        self.before_retry = _accepting_error(before_retry)
        self.fallback = fallback

    def wait(self, function: Any, error: Exception, attempt: int, began: float) -> float | None:
        """The wait before the next attempt, or None to fall back. Else it raises the error."""
        name = getattr(function, "__qualname__", None) or callables.short_name(function)
        kind = type(error).__name__  # its text may quote the arguments
        if not all(isinstance(leaf, CircuitOpen) for leaf in rules.leaves(error)):
            if not self._is_failure(error):
                raise error
            if attempt < self._attempts:
                wait = checks.seconds(self._waits(attempt), "backoff's result")
                if time.monotonic() + wait - began <= self._within:
                    log.info("%s() will retry in %.3g s after %s", name, wait, kind)
                    return wait
        if self.fallback is None:
            raise error
        log.info("%s() falls back after %s", name, kind)
        return None


def _accepting_error(hook: Callable[..., object] | None) -> Callable[[Exception], object]:
    if hook is None:
        return lambda _: None
    try:
        callables.signature(hook).bind()
    except TypeError:
        return hook
    except ValueError:  # a builtin with no signature, such as dict.clear
        pass
    return lambda _: hook()


def _wrap_sync(function: Callable[..., Any], policy: _RetryPolicy) -> Callable[..., Any]:
    wraps_async = callables.is_async(inspect.unwrap(function))
    if policy.async_hooks and not wraps_async:
        raise ConfigError(f"{policy.async_hooks[0]} is async, so {function!r} has to be too")

    def call(*args: Any, **kwargs: Any) -> Any:
        began, attempt = time.monotonic(), 0
        while True:
            attempt += 1
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                if wraps_async and isinstance(error, CircuitOpen) and _in_event_loop():
                    # The breaker refused before a coroutine was made, but the caller awaits one.
                    resume = (_raise(error), attempt, began)
                    return _wrap_async(function, policy, resume)(*args, **kwargs)
                if (wait := policy.wait(function, error, attempt, began)) is None:
                    assert policy.fallback is not None
                    return callables.finish(policy.fallback(*args, **kwargs))
                time.sleep(wait)
                callables.finish(policy.before_retry(error))
            else:
                if type(result) is not CoroutineType:
                    return result
                # A lambda or a wrapper looked sync. Its errors come when the result is awaited.
                return _wrap_async(function, policy, (result, attempt, began))(*args, **kwargs)

    return call


def _wrap_async(
    function: Callable[..., Any],
    policy: _RetryPolicy,
    resume: tuple[Awaitable[Any], int, float] | None = None,
) -> Callable[..., Any]:
    """`resume` is an attempt that a sync call has begun, its number, and when the first began."""
    import asyncio

    async def call(*args: Any, **kwargs: Any) -> Any:
        begun, attempt, began = resume or (None, 1, time.monotonic())
        while True:
            try:
                return await (begun or function(*args, **kwargs))
            except Exception as error:
                if (wait := policy.wait(function, error, attempt, began)) is None:
                    assert policy.fallback is not None
                    return await _await_if_needed(policy.fallback(*args, **kwargs))
                await asyncio.sleep(wait)
                await _await_if_needed(policy.before_retry(error))
            begun, attempt = None, attempt + 1

    return call


async def _raise(error: Exception) -> None:
    raise error


def _in_event_loop() -> bool:
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _await_if_needed(value: object) -> object:
    return await value if inspect.isawaitable(value) else value

"""`@app.cached` and `app.cache`."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack

from tarry._app.base import AppBase
from tarry._cache.cache import Cache
from tarry._cache.function import Cached, CachedFunction, CachedMethod
from tarry._cache.policy import CachePolicy, FunctionOptions
from tarry._cache.quota import purge
from tarry._cache.service import CacheService
from tarry._codec.annotations import signature_of
from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import ConfigError
from tarry._jobs.model.definition import default_name
from tarry._jobs.model.injection import dependencies, with_dependencies
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._jobs.state.registry import is_reloaded

P = ParamSpec("P")
R = TypeVar("R")

_PURGE_EVERY = 60.0


class CacheDecorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R]: ...


class _CachePurger(Feature):
    def __init__(self, service: CacheService) -> None:
        self._service = service

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        # A worker purges the main store in any case.
        return [MaintenanceTask("cache", self._purge)] if self._service.url else []

    def _purge(self) -> float:
        return 1.0 if purge(self._service.store) else _PURGE_EVERY

    def close(self) -> None:
        self._service.close()


class CacheMethods(AppBase):
    cache: Cache

    def _set_up_cache(self, url: str | None, max_bytes: int, local_bytes: int) -> None:
        self._cache_service = CacheService(self._core, url, max_bytes, local_bytes)
        self._cached: dict[str, Callable[..., Any]] = {}
        self.cache = Cache(self._cache_service)
        self._engine.features.append(_CachePurger(self._cache_service))

    def cached(self, ttl: Duration, **options: Unpack[FunctionOptions]) -> CacheDecorator:
        """Cache a function's results. On a miss, one caller in the cluster runs the function.

        It decorates `def` and `async def`. The arguments form the key, and the return annotation
        says how the value is stored. Durations are seconds or a `timedelta`.

        Args:
            ttl: How long a value is fresh.
            stale: How long after `ttl` the old value is served while one refresh runs.
            stale_if_error: How long after `ttl` the old value is served if the function raises.
            early: How eagerly a busy key is refreshed before it expires. Default 1; 0 is off.
            jitter: Each `ttl` is shortened by a random share up to this. Default 0.1.
            wait: How long to wait for another caller's load. Default 30; None is for ever.
            tags: Names for `app.cache.invalidate_tag`. They may contain `{parameter}`.
            strict: Always ask the store, and never answer from this process's memory.
            shared: Keep one entry for all callers, whatever values are carried.
            copy: With False, callers share one mutable value and must not change it.
            key: A template for the key, such as "doctor:{id}".
            ignore: Parameters that are not part of the key, such as "self".
            name: Identifies the function's entries. The default is `module.function`.

        Raises:
            InvalidArgument: An option is unknown or has a wrong value.
            ConfigError: The function is a generator, or another one has the same name.

        Example:
            @app.cached(ttl=3600, stale=300, tags=["dept:{dept}"])
            def doctors(dept: str) -> list[Doctor]: ...
        """
        if callable(ttl):
            raise ConfigError("@app.cached needs a time to live, as in @app.cached(ttl=60)")
        policy = CachePolicy(ttl, options, FunctionOptions.__optional_keys__)

        def decorate(function: Callable[..., Any]) -> Any:
            _check(function)
            name = checks.name(options.get("name") or default_name(function), "a function's name")
            inner = inspect.unwrap(function)
            if not is_reloaded(self._cached.get(name, inner), inner):
                raise ConfigError(
                    f"two cached functions are named {name!r}, and would share their values: "
                    "give one another name="
                )
            service, run, supplied = self._cache_service, _runner(function), dependencies(function)
            call = CachedFunction(service, function, run, supplied, name, policy, options).call
            self._cached[name] = inner
            first = next(iter(signature_of(function).parameters), None)
            return CachedMethod(call) if first in ("self", "cls") else call

        return decorate


def _runner(function: Callable[..., Any]) -> Callable[..., Any]:
    """The cache passes every argument, so a dependency that was left out arrives as its default."""
    needs = dependencies(function)
    if not needs:
        return function
    signature = signature_of(function)
    call = with_dependencies(function, inspect.iscoroutinefunction(function))

    def run(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name, need in needs.items():
            if bound.arguments[name] is need:
                del bound.arguments[name]
        return call(*bound.args, **bound.kwargs)

    return run


def _check(function: Callable[..., Any]) -> None:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise ConfigError(
            f"@app.cached takes a function, got {function!r}. Put it below decorators such as "
            "@app.task, @classmethod and @property"
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"{function.__name__}() is a generator: return a list to cache it")

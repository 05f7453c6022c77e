"""`@app.cached` and `app.cache`."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack

from tarry._app.base import AppBase
from tarry._cache.cache import Cache
from tarry._cache.function import Cached, CachedFunction
from tarry._cache.keys import is_fastapi_marker
from tarry._cache.keywords import with_keywords
from tarry._cache.method import CachedClassMethod, CachedMethod, bind_under_classmethod
from tarry._cache.policy import CachePolicy, FunctionOptions
from tarry._cache.quota import purge
from tarry._cache.service import CacheService
from tarry._codec.annotations import signature_of
from tarry._core import callables, checks
from tarry._core.checks import Duration
from tarry._errors import ConfigError
from tarry._jobs.api.task import Task
from tarry._jobs.model.injection import Dependency, dependencies, with_dependencies
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo

P = ParamSpec("P")
R = TypeVar("R")

_PURGE_EVERY = 60.0


class CacheDecorator(Protocol):
    """What `App.cached` returns: the decorator that makes a function cached."""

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
        self._cached: dict[str, callables.Declaration] = {}
        self.cache = Cache(self._cache_service)
        self._engine.features.append(_CachePurger(self._cache_service))

    def cached(self, ttl: Duration, **options: Unpack[FunctionOptions]) -> CacheDecorator:
        """Cache a function's results. On a miss, one caller in the cluster runs the function.

        It decorates `def` and `async def`, methods, partials and decorated functions. The arguments
        form the key, and the return annotation says how the value is stored. A value that cannot
        be stored is returned, with one warning. Durations are seconds or a `timedelta`.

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

        def decorate(declared: Any) -> Any:
            if isinstance(declared, staticmethod):
                return staticmethod(make(declared.__func__))
            if isinstance(declared, classmethod):
                return CachedClassMethod(CachedMethod(make(declared.__func__)))
            call = make(declared)
            if next(iter(signature_of(call).parameters), None) not in ("self", "cls"):
                return call
            method = CachedMethod(call)
            bind_under_classmethod(method, call.__qualname__)
            return method

        def make(declared: Any) -> Callable[..., Any]:
            function = _as_function(declared)
            name = checks.name(
                options.get("name") or callables.default_name(declared), "a function's name"
            )
            declaration, earlier = callables.Declaration(declared), self._cached.get(name)
            if earlier and not declaration.repeats(earlier):
                raise ConfigError(
                    f"two cached functions are named {name!r}, and would share their values: "
                    "give one another name="
                )
            supplied = _supplied(function)
            run = with_keywords(_runner(function, supplied), declared, signature_of(function))
            service = self._cache_service
            call = CachedFunction(service, function, run, supplied, name, policy, options).call
            self._cached[name] = declaration
            return call

        return decorate


def _supplied(function: Callable[..., Any]) -> dict[str, Dependency]:
    """The parameters with `tarry.Depends`. FastAPI fills in its own, as ordinary arguments."""
    defaults = [it.default for it in signature_of(function).parameters.values()]
    if any(map(is_fastapi_marker, defaults)) and not any(
        isinstance(it, Dependency) for it in defaults
    ):
        return {}
    return dependencies(function)


def _runner(function: Callable[..., Any], needs: dict[str, Dependency]) -> Callable[..., Any]:
    """The cache passes every argument, so a dependency that was left out arrives as its default."""
    if not needs:
        return function
    signature = signature_of(function)
    call = with_dependencies(function, inspect.iscoroutinefunction(function))

    def run(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name, need in needs.items():
            if bound.arguments.get(name) is need:
                del bound.arguments[name]
        return call(*bound.args, **bound.kwargs)

    return run


def _as_function(declared: Any) -> Callable[..., Any]:
    if not callable(declared) or isinstance(declared, type | Task):
        raise ConfigError(
            f"@app.cached takes a function, got {declared!r}. Put it below decorators such as "
            "@app.task and @property"
        )
    name = callables.short_name(declared)
    if callables.is_generator(declared):
        raise ConfigError(f"{name}() is a generator: return a list to cache it")
    try:
        return callables.as_function(declared)
    except ValueError:
        raise ConfigError(
            f"{name}() does not show its parameters: cache a function of your own that calls it"
        ) from None

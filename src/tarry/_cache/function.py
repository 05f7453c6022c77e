"""A cached function: what `@app.cached` makes of it."""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Collection, Coroutine, Hashable
from time import monotonic
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from tarry._cache import shortcut
from tarry._cache.address import Address
from tarry._cache.fetch import Fetch
from tarry._cache.flights import loading
from tarry._cache.keys import Keys, Values
from tarry._cache.local import Held, Shortcuts
from tarry._cache.manners import BLOCKING, Manner, finish
from tarry._cache.policy import FunctionOptions, Policy, listed
from tarry._cache.request import UNDECODABLE, Copy, Loader, Request, Source
from tarry._cache.service import Service
from tarry._core import checks

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
S = TypeVar("S")

_ADDRESSES = 256  # remembered for each function, for calls that the local tier does not answer
_LARGEST_KEY = 1000


class Cached(Protocol[P, R_co]):
    """A cached function. For an async one, `refresh` is async as the function is."""

    __name__: str
    __wrapped__: Callable[..., Any]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def refresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Load now, store the value and return it. Others get the old one until then."""

    @overload
    async def arefresh(
        self: "Cached[P, Coroutine[Any, Any, R]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def arefresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def invalidate(self, /, *args: Any, **kwargs: Any) -> None:
        """Drop the value for these arguments, for everyone. Ignored ones may be left out."""

    async def ainvalidate(self, /, *args: Any, **kwargs: Any) -> None: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Cached[Concatenate[S, Q], R]", instance: S, owner: type | None = None, /
    ) -> "Cached[Q, R]": ...


class CachedFunction:
    """`run` is `function` with the parameters named in `supplied` filled in."""

    def __init__(
        self, service: Service, function: Callable[..., Any], run: Callable[..., Any],
        supplied: Collection[str], name: str, policy: Policy, options: FunctionOptions,
    ) -> None:  # fmt: skip
        self._service, self._policy, core = service, policy, service.core
        self._variables = {} if policy.shared else core.carried.variables
        ignored = listed(options.get("ignore", ()), "ignore")
        key = checks.name(options["key"], "key") if "key" in options else None
        self._keys = keys = Keys(
            function, name, core.codec, key, policy.tags, [*ignored, *supplied]
        )
        what = f"{function.__name__}(): the result"
        self._source = Source(name, keys.folder, policy, keys.result, what)
        self._detachable = not ignored
        self._shortcuts: Shortcuts = {}
        self._addresses: dict[Hashable, Address] = {}
        self._is_async = is_async = inspect.iscoroutinefunction(function)
        self._manner: Manner = service.awaiting if is_async else BLOCKING
        self.call, self._bind, self._invoke = shortcut.write(
            keys.parameters,
            None if keys.uses_ignored else keys.keyed,
            is_async,
            function=run,
            fetch=self._fetch if is_async else lambda *both: finish(self._fetch(*both)),
            find=self._shortcuts.get,
            decode=keys.result.adecode if is_async else keys.result.decode,
            what=what,
            carried=self._variables,
            context=self._context,
            spared=self._spared,
            core=core,
            loading=loading.get,
            monotonic=monotonic,
            undecodable=UNDECODABLE,
        )
        functools.update_wrapper(self.call, function)
        self._bind.__qualname__ = function.__qualname__  # for the message of a wrong call
        for method in (self.invalidate, self.ainvalidate, self.refresh, self.arefresh):
            setattr(self.call, method.__name__, method)

    def invalidate(self, /, *args: Any, **kwargs: Any) -> None:
        for address in self._keys.readings(args, kwargs):
            self._service.invalidate(address)

    async def ainvalidate(self, /, *args: Any, **kwargs: Any) -> None:
        await self._service.core.offload(self.invalidate, *args, **kwargs)

    def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        request = self._request(self._bind(*args, **kwargs))
        work = Fetch(self._service.site(), request, self._manner).refresh()
        return work if self._is_async else finish(work)

    async def arefresh(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_async:
            return await self.refresh(*args, **kwargs)
        import asyncio

        return await asyncio.to_thread(self.refresh, *args, **kwargs)

    def _request(self, values: Values, key: Hashable = None) -> Request:
        address = self._addresses.get(key)
        if address is None:
            variant = self._service.core.carried.key() if self._variables else b""
            address = self._keys.address(values, variant)
            if (shortcut.weigh(key) or math.inf) < _LARGEST_KEY:
                if len(self._addresses) >= _ADDRESSES:
                    self._addresses = {}
                self._addresses[key] = address
        copy = functools.partial(self._copy, values) if self._detachable else None
        return Request(self._source, address, functools.partial(self._invoke, *values), copy)

    def _copy(self, values: Values) -> Copy:
        encoded = self._keys.snapshot(values)

        async def revive(manner: Manner) -> Loader:
            return functools.partial(self._invoke, *await self._keys.revive(encoded, manner))

        return revive

    async def _fetch(self, values: Values, key: Hashable) -> Any:
        fetch = await self._service.fetch(self._request(values, key), self._manner)
        held = fetch.held
        own = held and held.codec is self._source.codec and not held.provisional
        if held and own and not held.shortcut and (size := shortcut.weigh(key)):
            held.calm_until = held.fresh_until - self._policy.horizon(held.took)
            held.counts = fetch.counts
            fetch.site.tier.add_shortcut(held, self._shortcuts, key, size)
        return fetch.value

    def _context(self) -> list[Any]:
        """The carried values' part of a shortcut's key."""
        parts: list[Any] = []
        for variable, _, keyed, _ in self._variables.values():
            if keyed:
                value = variable.get(parts)
                parts += (None, None) if value is parts else (value, type(value))
        return parts

    def _spared(self, held: Held, now: float) -> bool:
        """Near expiry, each hit draws lots for an early refresh."""
        held.due = held.due or self._policy.due(held.fresh_until - now, held.took)
        return not held.due


class Method:
    """A cached function in a class, whose `refresh` and `invalidate` are bound as it is."""

    def __init__(self, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, call)
        self._call = call
        # From 3.13, @classmethod binds this object itself and never asks `__get__`.
        if sys.version_info >= (3, 12) and inspect.iscoroutinefunction(call):
            inspect.markcoroutinefunction(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._call if instance is None else _Bound(self._call, instance)


class _Bound(functools.partial[Any]):
    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        bound = name in ("invalidate", "ainvalidate", "refresh", "arefresh")
        return functools.partial(found, *self.args) if bound else found

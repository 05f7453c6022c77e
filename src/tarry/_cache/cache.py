"""`app.cache`: values by key, invalidation and the report."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, Unpack, overload

from tarry._cache.address import CacheAddress, entry_prefix, family, key_name
from tarry._cache.io_backend import SYNC_IO, IOBackend, run_sync
from tarry._cache.policy import CacheOptions, CachePolicy
from tarry._cache.read import MISSING, CacheRead
from tarry._cache.report import CacheStats
from tarry._cache.request import CacheRequest, CacheSpec, Loader
from tarry._cache.service import CacheService
from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument

T = TypeVar("T")
D = TypeVar("D")

_OPTIONS = CacheOptions.__optional_keys__


class Cache:
    """`type` is the value's annotation. Without one, the value must be plain JSON."""

    def __init__(self, service: CacheService) -> None:
        self._service = service

    def get_or_load(
        self, key: str, loader: Callable[[], T], *, ttl: Duration, type: Any = Any,
        **options: Unpack[CacheOptions],
    ) -> T:  # fmt: skip
        """The key's value. If there is none, one caller in the cluster runs `loader`."""
        request = self._request(key, type, ttl, options, loader)
        value: T = run_sync(self._service.get_or_load(request, SYNC_IO)).value
        return value

    async def aget_or_load(
        self, key: str, loader: Callable[[], Awaitable[T]], *, ttl: Duration, type: Any = Any,
        **options: Unpack[CacheOptions],
    ) -> T:  # fmt: skip
        request = self._request(key, type, ttl, options, loader)
        value: T = (await self._service.get_or_load(request, self._service.async_io)).value
        return value

    @overload
    def get(
        self, key: str, *, type: type[T], strict: bool = False, shared: bool = False
    ) -> T | None: ...
    @overload
    def get(
        self, key: str, default: D, *, type: type[T], strict: bool = False, shared: bool = False
    ) -> T | D: ...
    @overload
    def get(
        self, key: str, default: Any = None, *, type: Any = Any, strict: bool = False,
        shared: bool = False,
    ) -> Any: ...  # fmt: skip
    def get(
        self, key: str, default: Any = None, *, type: Any = Any, strict: bool = False,
        shared: bool = False,
    ) -> Any:  # fmt: skip
        """The key's fresh value. `default` if there is none, or the store is down."""
        return run_sync(
            self._get(key, default, type, {"strict": strict, "shared": shared}, SYNC_IO)
        )

    async def aget(
        self, key: str, default: Any = None, *, type: Any = Any, strict: bool = False,
        shared: bool = False,
    ) -> Any:  # fmt: skip
        options: CacheOptions = {"strict": strict, "shared": shared}
        return await self._get(key, default, type, options, self._service.async_io)

    def set(
        self, key: str, value: object, *, ttl: Duration, type: Any = Any, tags: Sequence[str] = (),
        jitter: float = 0.1, shared: bool = False,
    ) -> None:  # fmt: skip
        """Replace the key's value. A load that is under way will not overwrite it."""
        request = self._request(key, type, ttl, {"tags": tags, "jitter": jitter, "shared": shared})
        self._service.put(request.spec, request.address, value)

    async def aset(
        self, key: str, value: object, *, ttl: Duration, type: Any = Any, tags: Sequence[str] = (),
        jitter: float = 0.1, shared: bool = False,
    ) -> None:  # fmt: skip
        await self._service.core.offload(
            self.set, key, value, ttl=ttl, type=type, tags=tags, jitter=jitter, shared=shared
        )

    def invalidate(self, key: str) -> None:
        """Drop the key's value, for everyone."""
        self._service.invalidate(
            CacheAddress(entry_prefix(family(_text(key, "key"))), key_name(key))
        )

    async def ainvalidate(self, key: str) -> None:
        await self._service.core.offload(self.invalidate, key)

    def invalidate_tag(self, tag: str, *, connection: object = None) -> None:
        """Drop every value with this tag: now, or when the transaction on `connection` commits."""
        service = self._service
        # A test's store in memory cannot take part in a transaction.
        if connection is None or service.core.stand_in:
            service.invalidate_tag(_text(tag, "tag"))
        else:
            decide, records = service.at_commit(_text(tag, "tag"))
            service.store.transact_on(connection, decide, records=records)

    async def ainvalidate_tag(self, tag: str, *, connection: object = None) -> None:
        service = self._service
        if connection is None or service.core.stand_in:
            await service.core.offload(self.invalidate_tag, tag)
        else:
            decide, records = service.at_commit(_text(tag, "tag"))
            await service.store.atransact_on(connection, decide, records=records)

    def report(self) -> list[CacheStats]:
        """The last 24 hours of each cached function across the cluster, the busiest first."""
        return self._service.report()

    async def areport(self) -> list[CacheStats]:
        return await self._service.core.offload(self.report)

    async def _get(
        self, key: str, default: Any, type: Any, options: CacheOptions, io: IOBackend
    ) -> Any:
        request = self._request(key, type, 0, options)
        value = await CacheRead(self._service.runtime(), request, io, loads=False).get()
        return default if value is MISSING else value

    def _request(
        self, key: str, type: Any, ttl: Duration, options: CacheOptions, loader: Loader = tuple
    ) -> CacheRequest:
        key, policy, core = (
            checks.name(key, "key"),
            CachePolicy(ttl, options, _OPTIONS),
            self._service.core,
        )
        if not callable(loader):
            raise InvalidArgument("the loader must be a function: pass it without calling it")
        name = family(key)
        prefix = entry_prefix(name)
        spec = CacheSpec(name, prefix, policy, core.codec.value(type), f"the value for {name!r}")
        variant = b"" if policy.shared else core.carried.key()
        return CacheRequest(spec, CacheAddress(prefix, key_name(key), variant, policy.tags), loader)


def _text(value: str, what: str) -> str:
    """Of any length, since it may be what a template made of a long argument."""
    if not isinstance(value, str) or not value:
        raise InvalidArgument(f"{what} must be non-empty text, got {value!r}")
    return value

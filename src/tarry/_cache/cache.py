"""`app.cache`: values by key, invalidation and the report."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, Unpack, overload

from tarry._cache.address import CacheAddress, entry_prefix, family, key_name
from tarry._cache.io_backend import SYNC_IO, IOBackend, run_sync
from tarry._cache.policy import CacheOptions, CachePolicy
from tarry._cache.read import MISSING, CacheRead
from tarry._cache.report import CacheStats
from tarry._cache.request import CacheRequest, CacheSpec, Loader
from tarry._cache.service import CacheService
from tarry._cache.value_codec import CachedValueCodec
from tarry._codec.annotations import AnnotationScope
from tarry._core import checks
from tarry._core.checks import Duration
from tarry._errors import InvalidArgument

T = TypeVar("T")
D = TypeVar("D")

_OPTIONS = CacheOptions.__optional_keys__


class Cache:
    """Values by key, invalidation and the report. Get it as `app.cache`.

    In each method, `type` is the value's annotation, such as `list[Doctor]`. It is used to store
    the value and to read it back. Without it, the value is stored like an argument with no
    annotation.

    Example:
        wards = app.cache.get_or_load("wards", load_wards, ttl=60, tags=["hospital"])
        app.cache.invalidate_tag("hospital")
    """

    def __init__(self, service: CacheService) -> None:
        self._service = service
        self._codecs: dict[Any, CachedValueCodec] = {}

    def get_or_load(
        self,
        key: str,
        loader: Callable[[], T],
        *,
        ttl: Duration,
        type: Any = Any,
        **options: Unpack[CacheOptions],
    ) -> T:
        """Return the key's value. On a miss, one caller in the cluster runs `loader`.

        The other callers wait for that value. If the store is down, each process runs `loader`
        itself. An error from `loader` is raised unchanged. A value that cannot be stored is
        returned, with one warning.

        Args:
            key: Text of up to 255 bytes.
            loader: A function with no arguments that returns the value.
            ttl: How long the value is fresh, in seconds or as a `timedelta`.
            type: The value's annotation.
            **options: The options of `App.cached`, except `key`, `ignore` and `name`.

        Raises:
            LockTimeout: Another caller's load took longer than `wait`.
            InvalidArgument: An option is wrong.
        """
        request = self._request(key, type, ttl, options, loader)
        value: T = run_sync(self._service.get_or_load(request, SYNC_IO)).value
        return value

    async def aget_or_load(
        self,
        key: str,
        loader: Callable[[], Awaitable[T]],
        *,
        ttl: Duration,
        type: Any = Any,
        **options: Unpack[CacheOptions],
    ) -> T:
        """The async form of `get_or_load`. `loader` returns an awaitable."""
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
        self,
        key: str,
        default: Any = None,
        *,
        type: Any = Any,
        strict: bool = False,
        shared: bool = False,
    ) -> Any: ...
    def get(
        self,
        key: str,
        default: Any = None,
        *,
        type: Any = Any,
        strict: bool = False,
        shared: bool = False,
    ) -> Any:
        """Return the key's fresh value, without loading it.

        Args:
            key: Text of up to 255 bytes.
            default: Returned if there is no fresh value of that type, or the store is down.
            type: The value's annotation.
            strict: Always ask the store, and never answer from this process's memory.
            shared: Read the entry that all callers share, whatever values are carried.
        """
        return run_sync(
            self._get(key, default, type, {"strict": strict, "shared": shared}, SYNC_IO)
        )

    async def aget(
        self,
        key: str,
        default: Any = None,
        *,
        type: Any = Any,
        strict: bool = False,
        shared: bool = False,
    ) -> Any:
        """The async form of `get`, with the same arguments, result and errors."""
        options: CacheOptions = {"strict": strict, "shared": shared}
        return await self._get(key, default, type, options, self._service.async_io)

    def set(
        self,
        key: str,
        value: object,
        *,
        ttl: Duration,
        type: Any = Any,
        tags: Sequence[str] = (),
        jitter: float = 0.1,
        shared: bool = False,
    ) -> None:
        """Replace the key's value. A load that is already running will not overwrite it.

        If the value is too large or the cache is full, the old value is only removed.

        Args:
            key: Text of up to 255 bytes.
            value: What to store.
            ttl: How long the value is fresh, in seconds or as a `timedelta`.
            type: The value's annotation.
            tags: Names for `invalidate_tag`.
            jitter: `ttl` is shortened by a random share up to this.
            shared: Write the entry that all callers share, whatever values are carried.

        Raises:
            InvalidArgument: The value does not fit `type`.
            StoreUnavailable: The store is down.
        """
        request = self._request(key, type, ttl, {"tags": tags, "jitter": jitter, "shared": shared})
        self._service.put(request.spec, request.address, value)

    async def aset(
        self,
        key: str,
        value: object,
        *,
        ttl: Duration,
        type: Any = Any,
        tags: Sequence[str] = (),
        jitter: float = 0.1,
        shared: bool = False,
    ) -> None:
        """The async form of `set`, with the same arguments, result and errors."""
        await self._service.core.offload(
            self.set, key, value, ttl=ttl, type=type, tags=tags, jitter=jitter, shared=shared
        )

    def invalidate(self, key: str) -> None:
        """Remove the key's value, for all carried values.

        This process stops serving it at once, and the others within 1 s. Raises `StoreUnavailable`
        if the store is down.
        """
        self._service.invalidate(
            CacheAddress(entry_prefix(family(_text(key, "key"))), key_name(key))
        )

    async def ainvalidate(self, key: str) -> None:
        """The async form of `invalidate`, with the same arguments, result and errors."""
        await self._service.core.offload(self.invalidate, key)

    def invalidate_tag(self, tag: str, *, connection: object = None) -> None:
        """Remove every value that has this tag. Other processes notice within 1 s.

        Args:
            tag: One of the names that was given in `tags=`.
            connection: Your open transaction on the store's database. The values are then
                removed when it commits, and not at all if it rolls back.

        Raises:
            ConfigError: `connection` is to another database, or the app has a `cache_url`.
            StoreUnavailable: The store is down.
        """
        service = self._service
        # A test's store in memory cannot take part in a transaction.
        if connection is None or service.core.test_store:
            service.invalidate_tag(_text(tag, "tag"))
        else:
            decide, records = service.at_commit(_text(tag, "tag"))
            service.store.transact_on(connection, decide, records=records)

    async def ainvalidate_tag(self, tag: str, *, connection: object = None) -> None:
        """The async form of `invalidate_tag`, with the same arguments, result and errors."""
        service = self._service
        if connection is None or service.core.test_store:
            await service.core.offload(self.invalidate_tag, tag)
        else:
            decide, records = service.at_commit(_text(tag, "tag"))
            await service.store.atransact_on(connection, decide, records=records)

    def report(self) -> list[CacheStats]:
        """Return statistics for the last 24 hours of the whole cluster.

        There is one `CacheStats` for each cached function or family of keys, the busiest first.
        Raises `StoreUnavailable` if the store is down.
        """
        return self._service.report()

    async def areport(self) -> list[CacheStats]:
        """The async form of `report`, with the same arguments, result and errors."""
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
        spec = CacheSpec(name, prefix, policy, self._codec(type), f"the value for {name!r}")
        variant = b"" if policy.shared else core.carried.key()
        return CacheRequest(spec, CacheAddress(prefix, key_name(key), variant, policy.tags), loader)

    def _codec(self, annotation: Any) -> CachedValueCodec:
        try:
            return self._codecs[annotation]
        except (KeyError, TypeError):
            codec = CachedValueCodec(self._service.core.codec, annotation, AnnotationScope({}, {}))
        with suppress(TypeError):  # Annotated can have metadata that cannot be hashed
            codec = self._codecs.setdefault(annotation, codec)
        return codec


def _text(value: str, what: str) -> str:
    """Of any length, since it may be what a template made of a long argument."""
    if not isinstance(value, str) or not value:
        raise InvalidArgument(f"{what} must be non-empty text, got {value!r}")
    return value

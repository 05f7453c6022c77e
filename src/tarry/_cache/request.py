"""One call, as the cache sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tarry._cache.address import CacheAddress
from tarry._cache.io_backend import IOBackend, Work
from tarry._cache.policy import CachePolicy
from tarry._cache.value_codec import CachedValueCodec
from tarry._codec import MissingReference
from tarry._errors import InvalidArgument, TooLarge

# An entry of another type, or one that refers to a row that is gone, is a miss.
UNDECODABLE = (InvalidArgument, TooLarge, MissingReference)

Loader = Callable[[], Any]
LoaderFactory = Callable[[IOBackend], Work[Loader]]  # gives a loader with arguments of its own


class CacheSpec(NamedTuple):
    """What the calls of one function, or for one family of keys, have in common."""

    name: str
    prefix: str
    policy: CachePolicy
    codec: CachedValueCodec
    what: str  # starts a message about the value


class CacheRequest(NamedTuple):
    spec: CacheSpec
    address: CacheAddress
    loader: Loader
    # Copies the arguments for a load that continues after its caller has returned. None if the
    # loader may use an object that belongs to the caller, such as a database session.
    copy_arguments: Callable[[], LoaderFactory] | None = None

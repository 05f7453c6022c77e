"""A cached function in a class, whose `refresh` and `invalidate` are bound as it is."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_BOUND_TOO = ("invalidate", "ainvalidate", "refresh", "arefresh")


class CachedMethod:
    def __init__(self, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, call)
        self._call = call
        # With these, `inspect` takes the object for a function, and sees whether it is async.
        self.__code__, self.__defaults__ = call.__code__, call.__defaults__
        self.__kwdefaults__ = call.__kwdefaults__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._call if instance is None else _BoundCachedMethod(self._call, instance)


class CachedClassMethod(classmethod):  # type: ignore[type-arg]
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.__func__.__get__(owner or type(instance))


class _BoundCachedMethod(functools.partial[Any]):
    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return functools.partial(found, *self.args) if name in _BOUND_TOO else found


def bind_under_classmethod(method: CachedMethod, qualname: str) -> None:
    """Replace a `@classmethod` above `method` with a `CachedClassMethod`, once the class exists.

    From Python 3.13, `classmethod` never calls the `__get__` of what it wraps, so `refresh` could
    not learn the class. Nor does it pass on `__set_name__`. So a second object in the class body
    receives that call.
    """
    owner, _, name = qualname.rpartition(".")
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_qualname != owner:
        frame = frame.f_back
    if frame and "__qualname__" in frame.f_locals:
        # Libraries that collect a class's fields pass over names with two underscores.
        frame.f_locals[f"__tarry_bind_{name}__"] = _ClassMethodReplacer(method)


class _ClassMethodReplacer:
    def __init__(self, method: CachedMethod) -> None:
        self._method = method

    def __set_name__(self, owner: type, own_name: str) -> None:
        type.__delattr__(owner, own_name)
        for name, item in list(vars(owner).items()):
            if type(item) is classmethod and item.__func__ is self._method:
                type.__setattr__(owner, name, CachedClassMethod(self._method))

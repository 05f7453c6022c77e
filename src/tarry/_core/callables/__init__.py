"""Questions about any callable: a function, a method, a partial, an object, or a decorated one.

Ask them once, where the callable is declared. Some answers read a decorator's source.
"""

from tarry._core.callables.awaiting import finish
from tarry._core.callables.declaration import Declaration
from tarry._core.callables.kinds import is_async, is_generator, is_plain_generator
from tarry._core.callables.names import default_name, short_name
from tarry._core.callables.signatures import as_function, signature

__all__ = [
    "Declaration",
    "as_function",
    "default_name",
    "finish",
    "is_async",
    "is_generator",
    "is_plain_generator",
    "short_name",
    "signature",
]

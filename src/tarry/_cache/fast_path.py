"""Generates the wrapper of a cached function, with the function's own parameters.

A local hit is then one dictionary lookup, with no binding or encoding of arguments. It takes about
half the CPU time of a wrapper with `*args` and `**kwargs`. The generated source holds only
parameter names, which are identifiers.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import date
from enum import Enum
from inspect import Parameter, Signature
from typing import Any
from uuid import UUID

# Within each of these types, equal values have equal keys. Not so for 0.0 and -0.0, for one instant
# in two zones, or for (1,) and (True,).
_SAFE_KEY_TYPES = frozenset({str, int, bool, type(None), bytes, UUID, date})
_MOST_ITEMS = 8  # a larger key would be too large to remember

_WITH_FAST_PATH = """
{async_}def call{signature}:
    try:
        _t_key = ({key}) if not _t_carried else ({key} *_t_context(),)
        _t_hit = _t_find(_t_key)
    except _t_Exception:  # an argument cannot be hashed
        _t_key = _t_hit = None
    if _t_hit is not None:
        _t_now = _t_monotonic()
        _t_tier = _t_hit.tier
        if (
            _t_now < _t_tier.trusted_until
            and _t_tier.test_store is _t_core.test_store
            and not _t_loading()
            and (_t_now < _t_hit.no_refresh_until or _t_may_skip_refresh(_t_hit, _t_now))
        ):
            _t_hit.used = True
            if _t_hit.has_value:
                _t_hit.counts.hits += 1
                return _t_hit.value
            try:
                if _t_hit.native:
                    _t_value = _t_hit.native(_t_hit.data)
                else:
                    _t_value = {await_}_t_decode(_t_hit.data, _t_what)
            except _t_undecodable:
                pass
            else:
                _t_hit.counts.hits += 1
                return _t_value
    return {await_}_t_slow_path(({values}), _t_key)
"""
_WITHOUT_FAST_PATH = """
{async_}def call{signature}:
    return {await_}_t_slow_path(({values}), None)
"""
_HELPERS = """
def bind{signature}:
    return ({values})

def invoke({values}):
    return _t_function({arguments})
"""
_ARGUMENT_SYNTAX: dict[object, str] = {
    Parameter.VAR_POSITIONAL: "*{0}",
    Parameter.KEYWORD_ONLY: "{0}={0}",
    Parameter.VAR_KEYWORD: "**{0}",
}


def generate(
    parameters: Sequence[Parameter],
    keyed: Sequence[Parameter] | None,
    is_async: bool,
    **names: Any,
) -> list[Callable[..., Any]]:
    """Generate three functions: `call`, `bind` and `invoke`.

    `call` is the wrapper. `bind` turns a call's arguments into one value for each parameter.
    `invoke` calls the function with those values.

    `keyed` are the parameters in the fast path's key, or None for no fast path.
    """
    bare = [it.replace(annotation=it.empty, default=it.empty) for it in parameters]
    source = ((_WITHOUT_FAST_PATH if keyed is None else _WITH_FAST_PATH) + _HELPERS).format(
        async_="async " * is_async,
        await_="await " * is_async,
        signature=Signature(bare),
        values="".join(f"{it.name}, " for it in parameters),
        key="".join(map(_key_part, keyed or ())),
        arguments=", ".join(
            _ARGUMENT_SYNTAX.get(it.kind, "{0}").format(it.name) for it in parameters
        ),
    )
    # The prefix keeps a parameter named `type` or `key` from hiding what the code needs.
    names |= {"type": type, "Exception": Exception, "flatten": _flatten}
    scope = {f"_t_{name}": value for name, value in names.items()}
    exec(compile(source, "<tarry cached>", "exec"), scope)
    optional = [it for it in parameters if it.default is not it.empty]
    for function in (scope["call"], scope["bind"]):
        function.__defaults__ = tuple(it.default for it in optional if it.kind < it.KEYWORD_ONLY)
        function.__kwdefaults__ = {
            it.name: it.default for it in optional if it.kind is it.KEYWORD_ONLY
        }
    return [scope["call"], scope["bind"], scope["invoke"]]


def _key_part(parameter: Parameter) -> str:
    if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
        return f"*_t_flatten({parameter.name}), "
    return f"{parameter.name}, _t_type({parameter.name}), "


def _flatten(many: tuple[Any, ...] | dict[str, Any]) -> list[Any]:
    items = [len(many), *many, *(many.values() if isinstance(many, dict) else ())]
    return [part for item in items for part in (item, type(item))]


def flat_key(values: Iterable[Any]) -> Hashable:
    """A key like the fast path's, for arguments among which are short lists or dicts of scalars.

    It is None for any other arguments. Its first pair keeps it apart from the fast path's keys.
    """
    parts: list[Any] = [None, ...]
    for value in values:
        cls = type(value)
        if cls in _SAFE_KEY_TYPES:
            parts += (value, cls)
        elif (cls is list or cls is dict) and len(value) <= _MOST_ITEMS:
            parts += (len(value), cls)
            for item in value if cls is list else (*value, *value.values()):
                if (kind := type(item)) not in _SAFE_KEY_TYPES:
                    return None
                parts += (item, kind)
        else:
            return None
    return tuple(parts)


def key_size(key: Hashable) -> int | None:
    """The size of a fast-path key in bytes, or None if equal keys could mean different calls."""
    if not isinstance(key, tuple):
        return None
    values = key[::2]
    if all(type(value) in _SAFE_KEY_TYPES or isinstance(value, Enum | type) for value in values):
        return 150 + sys.getsizeof(key) + sum(map(sys.getsizeof, values))
    return None

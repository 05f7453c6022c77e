"""The parameters that callers see, once decorators have supplied or added theirs."""

import ast
import functools
import inspect
from collections.abc import Callable
from inspect import Parameter, Signature
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from tarry._codec.annotations import signature_of
from tarry._core.callables.kinds import is_async
from tarry._core.callables.names import named
from tarry._core.callables.source import (
    attributes,
    python_function,
    source_of,
    wrapped_by,
    wrapt_function,
)
from tarry._core.callables.wrapper_calls import WrapperCalls


class _Supplied:
    def __repr__(self) -> str:
        return "<supplied by a decorator>"


_SUPPLIED = _Supplied()  # the default of a parameter that a wrapper may fill
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Interface(NamedTuple):
    signature: Signature
    by_position: frozenset[str] = frozenset()  # a wrapper cannot take these as keywords
    # A wrapper passes these itself. They stay in the signature because they have a default, and
    # defaults are part of the keys of unique and cached calls.
    withheld: frozenset[str] = frozenset()


def signature(function: Callable[..., Any]) -> Signature:
    """Return the signature that callers see. Raises `ValueError` for some built-ins."""
    return _interface(function).signature


def as_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function or method that calls `function`, and that `inspect` describes correctly.

    It has a name and the signature that callers see, and it is `async def` if `is_async` holds.
    It accepts keywords even where a wrapper needs positions. A plain function is returned as it is.
    """
    if type(function) is FunctionType and not (function.__closure__ or vars(function)):
        return function
    seen, by_position, withheld = _interface(function)
    awaited = is_async(function)
    if (
        (inspect.isfunction(function) or inspect.ismethod(function))
        and not (by_position or withheld)
        and _is_described_by(function, seen)
        and awaited == inspect.iscoroutinefunction(function)
    ):
        return function
    positional = _positional(seen)
    count = max((i + 1 for i, it in enumerate(positional) if it.name in by_position), default=0)

    def call(*args: Any, **kwargs: Any) -> Any:
        values = list(args)
        for name in withheld & kwargs.keys() & seen.parameters.keys():
            if kwargs[name] is seen.parameters[name].default:
                del kwargs[name]
        for parameter in positional[len(args) : count]:
            if parameter.name not in kwargs and parameter.default is Parameter.empty:
                break
            values.append(kwargs.pop(parameter.name, parameter.default))
        # A caller that fills in defaults has passed the marker, which the wrapper must not get.
        gap = next((i for i, value in enumerate(values) if value is _SUPPLIED), len(values))
        kwargs |= {it.name: value for it, value in zip(positional[gap:], values[gap:])}  # noqa: B905
        return function(*values[:gap], **{k: v for k, v in kwargs.items() if v is not _SUPPLIED})

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    adapter = functools.update_wrapper(acall if awaited else call, named(function), updated=())
    # Annotations are resolved in the module of the innermost function.
    inner = function if hasattr(function, "__wrapped__") else wrapped_by(function) or function
    vars(adapter).update(__wrapped__=inner, __signature__=seen)
    return adapter


def _is_described_by(function: Callable[..., Any], seen: Signature) -> bool:
    try:
        return _layout(signature_of(function)) == _layout(seen)
    except ValueError:
        return False


def _layout(of: Signature) -> list[tuple[str, int, int]]:
    return [(it.name, it.kind, id(it.default)) for it in of.parameters.values()]


def _positional(of: Signature) -> list[Parameter]:
    return [it for it in of.parameters.values() if it.kind < Parameter.VAR_POSITIONAL]


def _interface(function: Any) -> _Interface:
    kind, own = type(function), attributes(function)
    if kind is MethodType:
        inner = _interface(function.__func__)
        return inner._replace(signature=signature_of(MethodType(_stub(inner), function.__self__)))
    if isinstance(function, functools.partial):
        inner = _interface(function.func)
        bound = functools.partial(_stub(inner), *function.args, **function.keywords)
        return inner._replace(signature=signature_of(bound))
    wrapped = wrapped_by(function)
    # `wraps` copies attributes outwards, so only the innermost holder of one has declared it.
    declared = {name for name in own if own[name] is not getattr(wrapped, name, None)}
    if wrapped is None and kind is not FunctionType and "__signature__" not in own:
        method = python_function(function)
        if method and not isinstance(function, type):
            return _interface(MethodType(method, function))
    if wrapped is None or "__signature__" in declared:
        return _Interface(signature_of(function))
    inner = _interface(wrapped)
    if "patchings" in declared:
        return _through(inner, WrapperCalls.of_mock_patch(own["patchings"]), [])
    if body := wrapt_function(function):
        source = source_of(body)
        calls = source and WrapperCalls.of_wrapt(source, wrapped)
        return _through(inner, calls, []) if calls else inner
    source = source_of(function)
    if source is None or not (calls := WrapperCalls.of_wrapper(source, wrapped)):
        return inner
    return _through(inner, calls, _own_parameters(function, source.node.args))


def _stub(interface: _Interface) -> Callable[..., Any]:
    def stub() -> None: ...

    vars(stub)["__signature__"] = interface.signature
    return stub


def _own_parameters(wrapper: Any, node: ast.arguments) -> list[Parameter]:
    """The wrapper's named parameters. They have no annotations, because `wraps` replaced those."""
    function = python_function(wrapper)
    assert function is not None
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    parameters = list(signature_of(bare).parameters.values())
    if function is not wrapper and (node.posonlyargs or node.args):
        del parameters[0]  # `self`
    return [it for it in parameters if it.kind not in _VARIADIC]


def _through(inner: _Interface, calls: WrapperCalls, own: list[Parameter]) -> _Interface:
    """Return the interface of a wrapper, given that of the function which it wraps."""
    parameters, own_names = inner.signature.parameters, {it.name for it in own}
    given = [call.arguments(_positional(inner.signature)) for call in calls.calls]
    # For each of the wrapper's parameters, the inner one that receives it.
    receivers = {name: name for name in own_names if name in parameters} | {
        variable: name
        for arguments in given
        for name, variable in arguments.items()
        if variable in own_names and name in parameters and name not in own_names
    }
    by_position, withheld, result = set(inner.by_position), set(inner.withheld), []
    if not any(it.kind is Parameter.VAR_KEYWORD for it in parameters.values()):
        taken = sorted(calls.keywords_popped - parameters.keys() - own_names)
        result += [Parameter(it, Parameter.KEYWORD_ONLY, default=_SUPPLIED) for it in taken]
    for parameter in own:
        if (name := receivers.get(parameter.name)) is None:
            # The marker keeps the wrapper's own default out of those keys.
            required = parameter.default is Parameter.empty
            result.append(parameter if required else parameter.replace(default=_SUPPLIED))
            continue
        receiver = parameters[name]
        if name != parameter.name and parameter.kind is Parameter.KEYWORD_ONLY:
            receiver = receiver.replace(name=parameter.name)
        elif name != parameter.name or parameter.kind is Parameter.POSITIONAL_ONLY:
            by_position.add(name)
        if receiver.default is Parameter.empty:
            receiver = receiver.replace(default=parameter.default)
        result.append(
            receiver.replace(kind=parameter.kind) if parameter.kind > receiver.kind else receiver
        )

    for name, parameter in parameters.items():
        supplied = [name in arguments for arguments in given]
        if name in receivers.values():
            continue
        if (all(supplied) or not calls.is_variadic) and name not in calls.keywords_named:
            if parameter.default is not Parameter.empty:
                withheld.add(name)
                result.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
            continue
        optional = any(supplied) or name in calls.keywords_set or calls.is_unclear
        if optional and parameter.default is Parameter.empty and parameter.kind not in _VARIADIC:
            parameter = parameter.replace(default=_SUPPLIED)
        result.append(parameter)

    seen = _valid(inner.signature, result)
    if calls.needs_positions:
        for parameter in _positional(seen):
            if parameter.name in calls.keywords_named:
                break
            by_position.add(parameter.name)
    return _Interface(seen, frozenset(by_position), frozenset(withheld))


def _valid(base: Signature, parameters: list[Parameter]) -> Signature:
    """Put parameters in an order that Python allows: no required position after an optional one."""
    ordered, optional = [], False
    for parameter in sorted(parameters, key=lambda it: it.kind):
        if parameter.kind < Parameter.VAR_POSITIONAL:
            if optional and parameter.default is Parameter.empty:
                parameter = parameter.replace(default=_SUPPLIED)
            optional = parameter.default is not Parameter.empty
        ordered.append(parameter)
    return base.replace(parameters=ordered)

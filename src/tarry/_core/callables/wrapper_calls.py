"""How a wrapper passes arguments to the function that it wraps."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any, NamedTuple, Self

from tarry._core.callables.source import Source

# An argument is shown as the name of the variable that is passed, or None for another expression.
_Argument = str | None


class InnerCall(NamedTuple):
    """The arguments that a call has besides the wrapper's own `*args` and `**kwargs`."""

    before: list[_Argument]
    after: list[_Argument]
    keywords: dict[str, _Argument]

    def arguments(self, positional: Sequence[Parameter]) -> dict[str, _Argument]:
        """Return them by the name of the parameter that gets each."""
        rest = [it for it in positional[len(self.before) :] if it.name not in self.keywords]
        required = [it.name for it in rest if it.default is it.empty]
        last = required if len(required) >= len(self.after) else [it.name for it in rest]
        return (
            {it.name: argument for it, argument in zip(positional, self.before, strict=False)}
            | dict(zip(reversed(last), reversed(self.after), strict=False))
            | self.keywords
        )


@dataclass
class WrapperCalls:
    calls: list[InnerCall] = field(default_factory=list)
    is_variadic: bool = True  # it has `*args` or `**kwargs`
    is_unclear: bool = False  # it builds arguments at run time, so it may supply any of them
    needs_positions: bool = False  # it reads `args`, appends to them, or takes no `**kwargs`
    keywords_named: set[str] = field(default_factory=set)  # as in `kwargs.get("user")`
    keywords_set: set[str] = field(default_factory=set)  # as in `kwargs["user"] = ...`

    @classmethod
    def of_mock_patch(cls, patchings: Sequence[Any]) -> Self:
        """`mock.patch` appends each mock that it makes. `patch.multiple` passes them by name."""
        from unittest.mock import DEFAULT

        every = [it for patch in patchings for it in (patch, *patch.additional_patchers)]
        names = [it.attribute_name for it in every if it.new is DEFAULT]
        call = InnerCall([], [None] * names.count(None), dict.fromkeys(filter(None, names)))
        return cls([call], needs_positions=bool(call.after))

    @classmethod
    def read(cls, source: Source, wrapped: object) -> Self | None:
        """Return None if the wrapper leaves the call to other code."""
        star, stars = source.node.args.vararg, source.node.args.kwarg
        args, kwargs = star.arg if star else None, stars.arg if stars else None
        found = cls(is_variadic=bool(args or kwargs), needs_positions=bool(args and not kwargs))
        nodes = list(ast.walk(source.node))
        for node in nodes:
            if isinstance(node, ast.Call) and source.resolve(node.func) is wrapped:
                found._read_call(node, args, kwargs)
        uses: dict[str | None, list[ast.AST]] = {args: [], kwargs: []}
        for parent in nodes:
            for child in ast.iter_child_nodes(parent):
                if isinstance(child, ast.Name) and child.id in uses and not _unpacks(parent):
                    uses[child.id].append(parent)
                    if isinstance(child.ctx, ast.Store):
                        found.is_unclear = True
        found._read_keywords(nodes, kwargs)
        indexed = any(isinstance(it, ast.Subscript | ast.Assign) for it in uses[args])
        found.needs_positions |= indexed or bool(uses[args] and not uses[kwargs])
        if not found.calls and found.is_variadic and (found.needs_positions or found.keywords_set):
            found.calls.append(InnerCall([], [], {}))
        return found if found.calls else None

    def _read_call(self, node: ast.Call, args: str | None, kwargs: str | None) -> None:
        call = InnerCall([], [], {})
        side = call.before
        for argument in node.args:
            if not isinstance(argument, ast.Starred):
                side.append(_variable(argument))
            elif args and _variable(argument.value) == args:
                side = call.after
            else:
                call, self.is_unclear, self.is_variadic = InnerCall([], [], {}), True, True
                break
        for keyword in node.keywords:
            if keyword.arg:
                call.keywords[keyword.arg] = _variable(keyword.value)
            elif not kwargs or _variable(keyword.value) != kwargs:
                self.is_unclear = self.is_variadic = True
        self.needs_positions |= bool(call.after)
        self.calls.append(call)

    def _read_keywords(self, nodes: list[ast.AST], kwargs: str | None) -> None:
        for node in nodes if kwargs else ():
            match node:
                case ast.Subscript(ast.Name(name), key, context) if name == kwargs:
                    self._note(key, sets=isinstance(context, ast.Store))
                case ast.Compare(key, _, [ast.Name(name)]) if name == kwargs:
                    self._note(key, sets=False)
                case ast.Call(ast.Attribute(ast.Name(name), method), given) if name == kwargs:
                    sets = method in ("setdefault", "update")
                    for key in (*given[:1], *(ast.Constant(it.arg) for it in node.keywords)):
                        self._note(key, sets)

    def _note(self, key: ast.expr, sets: bool) -> None:
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            self.keywords_named.add(key.value)
            if sets:
                self.keywords_set.add(key.value)
        elif sets:
            self.is_unclear = True


def _variable(expression: ast.expr) -> _Argument:
    return expression.id if isinstance(expression, ast.Name) else None


def _unpacks(node: ast.AST) -> bool:
    return isinstance(node, ast.Starred) or (isinstance(node, ast.keyword) and node.arg is None)

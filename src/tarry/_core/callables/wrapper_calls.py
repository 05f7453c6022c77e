"""How a wrapper passes arguments to the function that it wraps."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from keyword import iskeyword
from typing import Any, NamedTuple, Self, TypeGuard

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
    keywords_popped: set[str] = field(default_factory=set)

    @classmethod
    def of_mock_patch(cls, patchings: Sequence[Any]) -> Self:
        """`mock.patch` appends each mock that it makes. `patch.multiple` passes them by name."""
        from unittest.mock import DEFAULT

        every = [it for patch in patchings for it in (patch, *patch.additional_patchers)]
        names = [it.attribute_name for it in every if it.new is DEFAULT]
        call = InnerCall([], [None] * names.count(None), dict.fromkeys(filter(None, names)))
        return cls([call], needs_positions=bool(call.after))

    @classmethod
    def of_wrapper(cls, source: Source, wrapped: object) -> Self | None:
        """Return None if the wrapper leaves the arguments and the call to other code."""
        star, stars = source.node.args.vararg, source.node.args.kwarg
        return cls._read(source, wrapped, star.arg if star else None, stars.arg if stars else None)

    @classmethod
    def of_wrapt(cls, source: Source, wrapped: object) -> Self | None:
        """The same for a function of (wrapped, instance, args, kwargs)."""
        names = [it.arg for it in source.node.args.args]
        if len(names) != 4:
            return None
        source = source._replace(names=source.names | {names[0]: wrapped})
        return cls._read(source, wrapped, names[2], names[3])

    @classmethod
    def _read(
        cls, source: Source, wrapped: object, args: str | None, kwargs: str | None
    ) -> Self | None:
        found = cls(is_variadic=bool(args or kwargs), needs_positions=bool(args and not kwargs))
        nodes = list(ast.walk(source.node))
        # For `args` and `kwargs`, the expressions that do more than pass them on.
        uses: dict[str | None, list[ast.AST]] = {args: [], kwargs: []}
        rebound = []
        for parent in nodes:
            for child in ast.iter_child_nodes(parent):
                if isinstance(child, ast.Name) and child.id in uses and not _unpacks(parent):
                    uses[child.id].append(parent)
                    if isinstance(child.ctx, ast.Store):
                        rebound.append(parent)
        extended = None
        if len(rebound) == 1 and not any(_is_condition_of(it, rebound[0]) for it in nodes):
            extended = _extended(rebound[0], args)
        found.is_unclear = bool(rebound) and extended is None
        for node in nodes:
            if isinstance(node, ast.Call) and source.resolve(node.func) is wrapped:
                unpacked = {_variable(it.value) for it in ast.walk(node) if _unpacks(it)}
                if any(uses[name] and name not in unpacked for name in uses):
                    found._note_unclear_call()  # it takes `args` or `kwargs` apart
                else:
                    found._read_call(node, args, kwargs, extended)
        found._read_keywords(nodes, kwargs)
        indexed = any(isinstance(it, ast.Subscript | ast.Assign) for it in uses[args])
        found.needs_positions |= indexed or bool(uses[args] and not uses[kwargs])
        changes = found.needs_positions or found.keywords_set or found.keywords_popped
        if not found.calls and found.is_variadic and changes:
            found.calls.append(InnerCall([], [], {}))
        return found if found.calls else None

    def _note_unclear_call(self) -> None:
        self.calls.append(InnerCall([], [], {}))
        self.is_unclear = self.is_variadic = True

    def _read_call(
        self, node: ast.Call, args: str | None, kwargs: str | None, extended: list[ast.expr] | None
    ) -> None:
        call = InnerCall([], [], {})
        side = call.before
        for given in node.args:
            for argument in extended if extended and _is_star(given, args) else [given]:
                if _is_star(argument, args):
                    side = call.after
                elif isinstance(argument, ast.Starred):
                    self._note_unclear_call()
                    return
                else:
                    side.append(_variable(argument))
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
                    if method == "pop" and given and isinstance(given[0], ast.Constant):
                        self.keywords_popped.update(filter(_is_name, [str(given[0].value)]))

    def _note(self, key: ast.expr, sets: bool) -> None:
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            self.keywords_named.add(key.value)
            if sets:
                self.keywords_set.add(key.value)
        elif sets:
            self.is_unclear = True


def _variable(expression: ast.expr) -> _Argument:
    return expression.id if isinstance(expression, ast.Name) else None


def _unpacks(node: ast.AST) -> TypeGuard[ast.Starred | ast.keyword]:
    return isinstance(node, ast.Starred) or (isinstance(node, ast.keyword) and node.arg is None)


def _is_star(expression: ast.expr, args: str | None) -> bool:
    starred = expression.value if isinstance(expression, ast.Starred) else None
    return isinstance(starred, ast.Name) and starred.id == args


def _is_name(text: str) -> bool:
    return text.isidentifier() and not iskeyword(text)


def _is_condition_of(node: ast.AST, statement: ast.AST) -> bool:
    return isinstance(node, ast.If | ast.For | ast.While) and statement in ast.walk(node)


def _extended(statement: ast.AST, args: str | None) -> list[ast.expr] | None:
    """Return the new items of `args` after a statement such as `args = (session,) + args`."""
    star = ast.Starred(ast.Name(args or ""))
    match statement:
        case ast.Assign([ast.Name(name)], ast.Tuple(items) | ast.List(items)) if name == args:
            return items if any(_is_star(it, args) for it in items) else None
        case ast.Assign(_, ast.BinOp(ast.Tuple(items), ast.Add(), ast.Name(name))) if name == args:
            return [*items, star]
        case ast.Assign(_, ast.BinOp(ast.Name(name), ast.Add(), ast.Tuple(items))) if name == args:
            return [star, *items]
        case ast.AugAssign(ast.Name(name), ast.Add(), ast.Tuple(items)) if name == args:
            return [star, *items]
    return None

"""Routes. A handler's annotations say what it reads, for the server and for the OpenAPI document.

A handler takes the app, then the variables of its path, and `query` and `body` if it has them.
"""

import typing
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from starlette.routing import compile_path

F = TypeVar("F", bound=Callable[..., Any])


class EmptyQuery(msgspec.Struct):
    pass


class Route:
    def __init__(self, method: str, path: str, handler: Callable[..., Any]) -> None:
        self.method, self.handler = method, handler
        self.pattern, self.path, variables = compile_path(path)
        self.variables = list(variables)
        hints = typing.get_type_hints(handler)
        self.query: type[Any] = hints.get("query", EmptyQuery)
        self.body: type[Any] | None = hints.get("body")
        self.returns = hints["return"]


class Routes(list[Route]):
    def _add(self, method: str, path: str) -> Callable[[F], F]:
        def add(handler: F) -> F:
            self.append(Route(method, path, handler))
            return handler

        return add

    def get(self, path: str) -> Callable[[F], F]:
        return self._add("GET", path)

    def post(self, path: str) -> Callable[[F], F]:
        """Every change is a POST, and every POST needs the write role."""
        return self._add("POST", path)

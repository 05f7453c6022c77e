"""The OpenAPI document, generated from the handlers so that it always matches them."""

from importlib.metadata import version
from typing import Any

import msgspec

from tarry.web._api import Enqueued
from tarry.web._http import Problem
from tarry.web._routes import Route, Routes

_REFERENCE = "#/components/schemas/{name}"


def document(routes: Routes) -> dict[str, Any]:
    kinds = [Problem, *(kind for r in routes for kind in (r.returns, r.body) if kind)]
    references, components = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    contents = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip(kinds, references, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route, contents)
        paths.setdefault(route.path.removeprefix("/api"), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "tarry", "version": version("tarry")},
        "servers": [{"url": "."}],  # relative to this document, wherever it is mounted
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, contents: dict[Any, Any]) -> dict[str, Any]:
    _, defined = msgspec.json.schema_components([route.query])
    query = defined[route.query.__name__]
    responses = {"200": {"description": "Done.", "content": contents[route.returns]}}
    if route.returns is Enqueued:
        responses["201"] = {"description": "A job was made.", "content": contents[Enqueued]}
    responses["default"] = {"description": "Refused.", "content": contents[Problem]}
    operation: dict[str, Any] = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "parameters": [
            *(
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in route.variables
            ),
            *(
                {"name": name, "in": "query", "required": name in query["required"], "schema": one}
                for name, one in query["properties"].items()
            ),
        ],
        "responses": responses,
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": contents[route.body]}
    return operation

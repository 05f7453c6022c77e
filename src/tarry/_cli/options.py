"""Options and parameter types that several commands share."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import click

from tarry._app import App
from tarry._errors import ConfigError
from tarry._loading import load_app
from tarry._stores.contract import Store
from tarry._stores.sql.sqlite import SQLiteStore

Command = Callable[..., None]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
app_option = click.option(
    "--app", "spec", metavar="MODULE:APP", help="The app to use. [default: $TARRY_APP]"
)


def app_spec(given: str | None) -> str | None:
    outer = click.get_current_context().find_root().params.get("spec")
    return given or outer or os.environ.get("TARRY_APP")


def check_exists(store: Store, advice: str) -> None:
    """A mistyped path must not look like an empty store."""
    if isinstance(store, SQLiteStore) and store.path and not os.path.exists(store.path):
        raise ConfigError(f"there is no store at {store.description}: {advice}")


def with_app(command: Command, *, creates: bool = False) -> Command:
    """Pass the command an app: the user's own, or an app without tasks on the store at --url."""

    @app_option
    @click.option("--url", help="The store, without loading an app. [default: $TARRY_URL]")
    @click.option("--namespace", help="With --url: the namespace. [default: $TARRY_NAMESPACE]")
    @functools.wraps(command)
    def wrapper(spec: str | None, url: str | None, namespace: str | None, **params: Any) -> None:
        outer = click.get_current_context().find_root().params
        url = url or outer.get("url")
        if url and (spec or outer.get("spec")):
            raise click.UsageError("give either --app or --url, not both")
        spec = None if url else app_spec(spec)
        if spec and namespace:
            raise click.UsageError("--namespace needs --url; an app sets its own namespace")
        app = load_app(spec) if spec else App(url, namespace=namespace)
        store = app._core.store
        if not (spec or creates):
            check_exists(store, "give --app or --url")
        try:
            command(app, **params)
        finally:
            app.close()

    return wrapper


class Seconds(click.ParamType[float]):
    name = "duration"
    _UNITS = (("ms", 0.001), ("", 1), ("s", 1), ("m", 60), ("min", 60), ("h", 3600), ("d", 86400))

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", str(value).lower())
        unit = dict(self._UNITS).get(match[2]) if match else None
        if match is None or unit is None:
            self.fail(f"{value!r} is not a duration, such as 30, 90s, 5m, 2h or 1d", param, ctx)
        return float(match[1]) * unit

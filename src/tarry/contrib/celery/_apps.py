"""The `App` behind a `tarry+` URL. A process's producers, backends and workers share it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tarry._app import App
from tarry._core import checks
from tarry._errors import ConfigError
from tarry._stores.common.url import redact
from tarry.contrib.celery._feature import CeleryJobs

SCHEME = "tarry+"
# Shorter than a native job's, because a job with a key is never pruned early.
KEEP = 3600.0

_APP_OPTIONS = frozenset(App.__init__.__kwdefaults__ or ())
_OWN_OPTIONS = frozenset({"keep", "priority"})
_REDIS_PRIORITY_OPTIONS = ("priority_steps", "queue_order_strategy")
_apps: dict[tuple[str, str, str | None], App] = {}


class CeleryOptions(NamedTuple):
    """What `broker_transport_options["tarry"]` says."""

    for_app: dict[str, Any]
    keep: float
    low_first: bool  # priority 0 is the most urgent, as on Celery's Redis transport

    @classmethod
    def of(cls, transport_options: Mapping[str, Any] | None) -> "CeleryOptions":
        outer = transport_options or {}
        given = outer.get("tarry") or {}
        if unknown := given.keys() - _APP_OPTIONS - _OWN_OPTIONS:
            raise ConfigError(
                f'broker_transport_options["tarry"] has no option {min(unknown)!r}; '
                f"there are {', '.join(sorted(_APP_OPTIONS | _OWN_OPTIONS))}"
            )
        was_on_redis = any(name in outer for name in _REDIS_PRIORITY_OPTIONS)
        order = given.get("priority", "low_first" if was_on_redis else "high_first")
        if order not in ("low_first", "high_first"):
            raise ConfigError(f"priority must be 'high_first' or 'low_first', got {order!r}")
        for_app = {name: given[name] for name in sorted(given.keys() & _APP_OPTIONS)}
        return cls(for_app, checks.seconds(given.get("keep", KEEP), "keep"), order == "low_first")


def store_url(broker_url: object) -> str:
    if not (isinstance(broker_url, str) and broker_url.startswith(SCHEME)):
        shown = redact(broker_url) if isinstance(broker_url, str) else "not one URL"
        raise ConfigError(
            f"the Celery app's broker is {shown}. Set broker_url to {SCHEME} and a store's URL, "
            f"such as {SCHEME}postgresql://localhost/clinic"
        )
    return broker_url.removeprefix(SCHEME)


def new_app(url: str, options: CeleryOptions) -> App:
    app = App(url, **options.for_app)
    app._engine.features.append(CeleryJobs(app._engine))
    return app


def shared_app(url: str, options: CeleryOptions) -> App:
    key = url, repr(options.for_app), os.environ.get("TARRY_NAMESPACE")
    return _apps.get(key) or _apps.setdefault(key, new_app(url, options))

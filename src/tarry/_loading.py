"""Finding the user's app from `module:attribute` or a file's path."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from tarry._app import App
from tarry._codec.class_names import importable_name
from tarry._errors import ConfigError


def load_app(spec: str, *, for_worker: bool = False) -> App:
    app = _find_app(spec)
    for feature in app._engine.features:
        feature.on_load(for_worker)
    return app


def load_celery_app(spec: str) -> Any:
    """The Celery app itself, whatever its broker is."""
    module, attribute = _import(spec)
    if (celery := _celery_in(module, attribute)) is None:
        raise ConfigError(f"{module.__name__}:{attribute or 'app'} is not a Celery app")
    return celery


def _import(spec: str) -> tuple[ModuleType, str]:
    spec = spec.strip()
    drive = spec[:2] if spec[1:3] in (":\\", ":/") else ""  # as in C:\clinic\tasks.py:app
    name, _, attribute = spec.removeprefix(drive).partition(":")
    name = drive + name
    root = Path(os.getcwd())
    if name.endswith(".py") or os.sep in name or "/" in name:
        file = Path(name).with_suffix(".py")
        if not file.is_file():
            raise ConfigError(f"cannot load the app: there is no file {file}")
        name, root = importable_name(file)
    if not name or name.startswith("."):
        raise ConfigError(f"cannot load the app {spec!r}: write it as module:attribute")
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    try:
        return importlib.import_module(name), attribute
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # a fault inside the user's module, which its traceback explains
        raise ConfigError(f"cannot load the app: no module {name!r} is found from {root}") from None


def _find_app(spec: str) -> App:
    module, attribute = _import(spec)
    name = module.__name__
    apps = {key: value for key, value in vars(module).items() if isinstance(value, App)}
    if not attribute and len(set(apps.values())) == 1:
        return next(iter(apps.values()))
    app = getattr(module, attribute or "app", None)
    if not isinstance(app, App) and (celery := _celery_in(module, attribute)):
        from tarry.contrib.celery import app_of

        return app_of(celery)
    if not isinstance(app, App):
        found = f"it has {', '.join(f'{name}:{key}' for key in apps)}" if apps else "it has none"
        raise ConfigError(f"{name}:{attribute or 'app'} is not a tarry.App; {found}")
    return app


def _celery_in(module: ModuleType, attribute: str) -> Any:
    """Without an attribute it looks where `celery -A` does, also in a package's `celery.py`."""
    names = [attribute] if attribute else ["app", "celery", *vars(module)]
    if kind := getattr(sys.modules.get("celery.app.base"), "Celery", None):
        for value in (getattr(module, name, None) for name in names):
            if issubclass(type(value), kind):  # `isinstance` would load Celery's lazy proxies
                return value
    inner = f"{module.__name__}.celery"
    if not attribute and hasattr(module, "__path__") and importlib.util.find_spec(inner):
        return _celery_in(importlib.import_module(inner), "")
    return None

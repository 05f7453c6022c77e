"""Model instances as arguments: stored as their primary keys, and loaded again by the job."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import router

from tarry._app import App
from tarry._jobs.api.run import CURRENT


def reference_models(app: App) -> None:
    for model in apps.get_models(include_auto_created=True):
        if model not in app._core.codec.registry:  # keep the project's own registration
            app.reference(model, dump=_key, load=_loader(model))


def _key(instance: Any) -> Any:
    if instance._state.adding:  # a key with a default is set before the row exists
        return None
    model = instance._meta.model
    if (home := router.db_for_write(model, instance=instance)) != router.db_for_write(model):
        raise ValueError(f"it is in the database {home!r}, where a job would not look for it")
    return instance.pk


def _loader(model: Any) -> Callable[[Any], Any]:
    def fetch(key: Any) -> Any:
        # A replica may not have the row yet, and a custom manager may filter it out.
        return model._base_manager.using(router.db_for_write(model)).filter(pk=key).first()

    def load(key: Any) -> Any:
        if (run := CURRENT.get(None)) and run._task.is_async:
            return sync_to_async(fetch)(key)  # on the job's thread, whose connection gets closed
        return fetch(key)

    return load

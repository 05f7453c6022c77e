"""Running a Celery project on tarry. Importing this teaches Celery the `tarry+` URLs."""

from typing import Any

from tarry._app import App
from tarry.contrib.celery import _internals

__all__ = ["app_of"]

_internals.register(f"{__name__}._transport:StoreTransport", f"{__name__}._backend:StoreBackend")


def app_of(celery_app: Any) -> App:
    """Return the `tarry.App` behind a Celery app, so that you can add native tasks to it.

    Its options come from `broker_transport_options["tarry"]`.

    Raises:
        ConfigError: The Celery app's broker is not a `tarry+` URL.

    Example:
        native = tarry.contrib.celery.app_of(celery_app)

        @native.task
        def export(region: str) -> None: ...
    """
    from tarry.contrib.celery._project import Project  # a plain producer never needs it

    return Project.of(celery_app).app

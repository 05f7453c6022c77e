"""The project's app with Django set up, as in `tarry worker tarry.contrib.django.worker:app`."""

import django
from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from tarry._errors import ConfigError
from tarry.contrib.django._setup import project_app

__all__ = ["app"]

try:
    settings.INSTALLED_APPS  # noqa: B018
except ImproperlyConfigured as error:
    raise ConfigError(str(error)) from None
if not apps.ready:
    django.setup()
if not apps.is_installed("tarry.contrib.django"):
    raise ConfigError('add "tarry.contrib.django" to INSTALLED_APPS')

app = project_app()
"""The project's `tarry.App`, with Django set up and every task imported."""

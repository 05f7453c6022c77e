"""What happens when Django starts."""

from importlib import import_module

from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules

from tarry.contrib.django._models import reference_models
from tarry.contrib.django._setup import options, project_app


class TarryConfig(AppConfig):
    """Makes every model a reference, and imports each installed app's `tasks` module."""

    name = "tarry.contrib.django"
    label = "tarry"

    def ready(self) -> None:
        reference_models(project_app())
        autodiscover_modules("tasks")
        imports = options().get("IMPORTS", ())
        for module in [imports] if isinstance(imports, str) else imports:
            import_module(module)

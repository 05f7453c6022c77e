"""What happens when Django starts."""

from importlib import import_module

from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules

from tarry.contrib.django._models import reference_models
from tarry.contrib.django._setup import options, project_app


class TarryConfig(AppConfig):
    """The Django app. To use it, add "tarry.contrib.django" to `INSTALLED_APPS`."""

    name = "tarry.contrib.django"
    label = "tarry"

    def ready(self) -> None:
        """Make every model a reference, and import the modules that define tasks.

        Those are each installed app's `tasks` module, and the modules in `TARRY["IMPORTS"]`.

        Raises:
            ConfigError: `settings.TARRY` is not valid.
        """
        reference_models(project_app())
        autodiscover_modules("tasks")
        imports = options().get("IMPORTS", ())
        for module in [imports] if isinstance(imports, str) else imports:
            import_module(module)

"""One module per kind of store. Adding a module here runs the whole suite on that store.

Each defines `Backend`: a context manager with a `url`. One that is a `Server` can also be killed,
restarted and put behind a `Proxy`.
"""

import importlib
import pkgutil

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))
EMBEDDED = {"sqlite", "memory"}


def backend(name, *settings):
    """A store that is not started yet. `settings` are written as that server expects them."""
    return importlib.import_module(f"{__name__}.{name}").Backend(*settings)

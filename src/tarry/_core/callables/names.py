"""What a callable is called."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def named(function: Callable[..., Any]) -> Any:
    """Return what gives the callable its name: itself, a partial's function, or its class."""
    if isinstance(getattr(function, "__qualname__", None), str):
        return function
    return named(function.func) if isinstance(function, partial) else type(function)


def short_name(function: Callable[..., Any]) -> str:
    """Return the name for messages, such as "send"."""
    return str(named(function).__name__)


def default_name(function: Callable[..., Any]) -> str:
    """Return the name that is stored, such as "shop.mail.send"."""
    owner = named(function)
    module = getattr(owner, "__module__", None)
    if module in ("__main__", "__mp_main__"):
        # The worker imports the same file under its real name.
        main = sys.modules[module]
        if spec := getattr(main, "__spec__", None):
            module = spec.name
        elif file := getattr(main, "__file__", None):
            module = importable_name(Path(file))[0]
    return f"{module}.{owner.__qualname__}"


def importable_name(file: Path) -> tuple[str, Path]:
    """Return a source file's module name, and the folder from which that name imports it."""
    path = file.absolute().with_suffix("")
    root = path.parent
    while (root / "__init__.py").exists():
        root = root.parent
    return ".".join(path.relative_to(root).parts).removesuffix(".__init__"), root

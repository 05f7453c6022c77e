"""The stored names of classes. A name is looked up only in modules that are already imported."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

_SCRIPTS = ("__main__", "__mp_main__")


def module_name(name: str) -> str:
    """The name under which other processes know a module. It differs only for the main script."""
    if name in _SCRIPTS:
        main = sys.modules.get(name)
        if spec := getattr(main, "__spec__", None):
            return str(spec.name)
        if file := getattr(main, "__file__", None):
            return _script_name(file)
    return name


@cache  # it reads the disk, and each step of a job asks
def _script_name(file: str) -> str:
    return importable_name(Path(file))[0]


def importable_name(file: Path) -> tuple[str, Path]:
    """A source file's module name, and the folder from which that name imports it."""
    path = file.absolute().with_suffix("")
    root = path.parent
    while (root / "__init__.py").exists():
        root = root.parent
    return ".".join(path.relative_to(root).parts).removesuffix(".__init__"), root


def package_of(module: str) -> str:
    return module_name(module).partition(".")[0]


def class_name(cls: type) -> str:
    return f"{module_name(cls.__module__)}:{cls.__qualname__}"


def find_class(name: str) -> type | None:
    """The imported class that `class_name` gives this name."""
    module, _, qualname = name.partition(":")
    for candidate in (*_SCRIPTS, module):
        found: Any = sys.modules.get(candidate)
        for part in qualname.split("."):
            found = _attributes(found).get(part)
        if issubclass(type(found), type) and class_name(found) == name:
            return found  # type: ignore[no-any-return]
    return None


def _attributes(owner: Any) -> Any:
    # Not getattr(), with which a lazy module would import something.
    try:
        base: Any = type if issubclass(type(owner), type) else object
        return base.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}

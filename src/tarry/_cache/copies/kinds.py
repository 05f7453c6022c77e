"""Which classes are copied, and by which copier. It imports an ORM only after the program has."""

import sys

from tarry._cache.copies import references
from tarry._cache.copies.copier import Copier
from tarry._codec import Codec


def _orm_copier(cls: type) -> Copier | None:
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    if "django" in packages:
        from tarry._cache.copies import django

        return django.copier_for(cls)
    if "sqlalchemy" in packages or hasattr(cls, "_sa_class_manager"):
        from tarry._cache.copies import sqlalchemy

        return sqlalchemy.copier_for(cls)
    return None


def _named(name: str) -> Copier:
    package = name.partition(".")[0]
    if package == "django" and package in sys.modules:
        from tarry._cache.copies import django

        return django.COPIERS[name]
    if package == "sqlalchemy" and package in sys.modules:
        from tarry._cache.copies import sqlalchemy

        return sqlalchemy.COPIERS[name]
    return {references.OBJECT.name: references.OBJECT}[name]


class CopyKinds:
    def __init__(self, types: Codec) -> None:
        self._types = types
        # A class that is defined inside a function cannot be found by its name.
        self._seen: dict[str, type] = {}

    def is_reference(self, cls: type) -> bool:
        registry = self._types.registry
        return any(base in registry and registry[base].is_reference for base in cls.__mro__)

    def copier_for(self, cls: type) -> Copier | None:
        registered = self._types.registry.get(cls)
        if registered and not registered.is_reference:  # app.codec says how to store it
            return None
        if copier := _orm_copier(cls):
            return copier
        return references.OBJECT if self.is_reference(cls) and references.can_copy(cls) else None

    def remember(self, copier: Copier, cls: type) -> str:
        """Return the name under which `find` gives this class."""
        name = copier.class_name(cls)
        self._seen[name] = cls
        return name

    def find(self, copier_name: str, name: str) -> tuple[Copier, type]:
        """Raises `LookupError` unless this process has that class, and would copy it that way."""
        copier = _named(copier_name)
        cls = self._seen.get(name) or copier.find_class(name)
        if cls is None or self.copier_for(cls) is not copier:
            raise LookupError(f"{name} is not known")
        return copier, cls

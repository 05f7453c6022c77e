"""Copies of Django's model instances and querysets."""

import copy
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Any
from uuid import UUID

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db.models import BooleanField, Case, Expression, Model, QuerySet, When
from django.db.models.base import ModelState
from django.db.models.fields.files import FieldFile
from django.db.models.query import ModelIterable
from django.db.models.utils import create_namedtuple_class

from tarry._cache.copies.copier import Copier, LazyQuery, NotLoaded, Parts
from tarry._errors import ConfigError

_PREFETCHED = "_prefetched_objects_cache"
_STORABLE = (
    NoneType, int, float, str, bytes, Decimal, UUID, date, time, timedelta, dict, list, Enum,
)  # fmt: skip


class ModelCopier(Copier):
    """Like pickle, it does not call `__init__` or send `post_init`, which could run queries."""

    name = "django.model"

    def class_name(self, cls: Any) -> str:
        return str(cls._meta.label) if hasattr(cls, "_meta") else super().class_name(cls)

    def find_class(self, name: str) -> type | None:
        try:
            return apps.get_model(name)  # type: ignore[no-any-return]
        except (LookupError, ValueError):
            return None

    def schema(self, cls: Any) -> object:
        return sorted(
            (it.attname, type(it).__name__, it.related_model._meta.label if it.is_relation else "")
            for it in cls._meta.concrete_fields
        )

    def take_apart(self, value: Any) -> Parts:
        attributes = dict(vars(value))
        state, prefetched = attributes.pop("_state"), attributes.pop(_PREFETCHED, {})
        key, texts = {}, {}
        for field in value._meta.concrete_fields:
            name = field.attname
            item = attributes.get(name)
            if isinstance(item, FieldFile):
                attributes[name] = item.name
            elif isinstance(item, memoryview):
                attributes[name] = bytes(item)
            elif not isinstance(item, _STORABLE) and (text := _as_text(field, value)) is not None:
                texts[name] = text
                del attributes[name]
            if field.primary_key and name in attributes:
                key[name] = attributes.pop(name)
        related = {}
        for name, rows in prefetched.items():
            accessor = _accessor_if_unfiltered(value, name, rows)
            related[name] = [accessor, rows._result_cache if accessor else rows]
        return Parts(
            [state.db, state.adding, key, texts], [attributes, dict(state.fields_cache), related]
        )

    def create(self, cls: Any, head: Any) -> Any:
        value = cls.__new__(cls)
        value._state = state = ModelState()
        state.db, state.adding, key, texts = head
        vars(value).update(key)
        for name, text in texts.items():
            vars(value)[name] = cls._meta.get_field(name).to_python(text)
        return value

    def fill(self, value: Any, state: Any) -> None:
        attributes, value._state.fields_cache, _ = state
        vars(value).update(attributes)

    def finish(self, value: Any, state: Any) -> None:
        prefetched = {}
        for name, (accessor, rows) in state[2].items():
            if accessor:
                rows = _with_results(getattr(value, accessor).get_queryset(), rows)
            prefetched[name] = rows
        if prefetched:
            setattr(value, _PREFETCHED, prefetched)


def _as_text(field: Any, instance: Any) -> str | None:
    """A custom field's value as `dumpdata` writes it, if it comes back equal from that."""
    with suppress(Exception):
        text, item = field.value_to_string(instance), vars(instance)[field.attname]
        back = field.to_python(text)
        if isinstance(text, str) and type(back) is type(item) and back == item:
            return text
    return None


def _accessor_if_unfiltered(instance: Any, cache_name: str, rows: Any) -> str | None:
    """The name of the related manager, if `rows` is what that manager selects by itself.

    The copy can then have the manager's own query, so `filter` and `set` work on it as usual.
    """
    for field in instance._meta.get_fields():
        if field.auto_created and (field.one_to_many or field.many_to_many):
            accessor = field.get_accessor_name()
            name = field.field.related_query_name() if field.many_to_many else accessor
        elif field.many_to_many:
            accessor = name = field.name
        else:  # the manager of a generic relation queries for a content type
            continue
        if name == cache_name and isinstance(rows, QuerySet) and rows._result_cache is not None:
            bare = copy.copy(instance)
            delattr(bare, _PREFETCHED)
            own, given = getattr(bare, accessor).get_queryset().query, rows.query
            parts = ("where", "order_by", "annotations", "distinct", "low_mark", "high_mark")
            return accessor if all(getattr(own, it) == getattr(given, it) for it in parts) else None
    return None


def _with_results(queryset: Any, rows: list[Any]) -> Any:
    queryset._result_cache, queryset._prefetch_done = rows, True
    return queryset


class QuerySetCopier(Copier):
    """A query cannot be stored as JSON. So the copy's own query selects the rows that it holds."""

    name = "django.queryset"

    def take_apart(self, value: Any) -> Parts:
        if value._result_cache is None:
            raise NotLoaded(LazyQuery(value.__len__, sync_to_async(value.__len__)))
        model, has_instances = value.model, issubclass(value._iterable_class, ModelIterable)
        # The rows of values() are plain data, so only this can show that their model has changed.
        fields = None if has_instances else repr(MODEL.schema(model))
        return Parts([model._meta.label, fields, value._db, value.ordered], value._result_cache)

    def create(self, cls: Any, head: Any) -> Any:
        label, fields, database, ordered = head
        model = apps.get_model(label)
        queryset = cls(model, using=database)
        if fields is not None:
            if fields != repr(MODEL.schema(model)):
                raise LookupError(f"{label} has changed")
            queryset = queryset.filter(_NoQuery()).values()
        return queryset.order_by("pk") if ordered else queryset.order_by()

    def finish(self, value: Any, state: Any) -> None:
        if issubclass(value._iterable_class, ModelIterable):
            keys = [row.pk for row in state]
            selected = value.filter(pk__in=keys)
            value.query = (selected.order_by(_Position(keys)) if value.ordered else selected).query
        _with_results(value, state)


class _Position(Expression):  # type: ignore[misc]
    """A row's place in `keys`. The CASE is costly to build, so that waits until a query runs."""

    def __init__(self, keys: list[Any]) -> None:
        super().__init__()
        self.keys = keys

    def resolve_expression(self, *args: Any, **kwargs: Any) -> Any:
        places = (When(pk=key, then=place) for place, key in enumerate(self.keys))
        return Case(*places, default=len(self.keys)).resolve_expression(*args, **kwargs)


class _NoQuery(Expression):  # type: ignore[misc]
    """A condition for rows with no known primary keys. Without it a query would match all rows."""

    output_field = BooleanField()

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        raise ConfigError(
            "a cached values() or values_list() queryset cannot run another query: "
            "filter and order it inside the cached function"
        )


class NamedRowCopier(Copier):
    """A row of `values_list(named=True)`. Django makes a class for each list of names."""

    name = "django.named"

    def class_name(self, cls: Any) -> str:
        return ",".join(cls._fields)

    def find_class(self, name: str) -> type | None:
        return create_namedtuple_class(*name.split(","))  # type: ignore[no-any-return]

    def take_apart(self, value: Any) -> Parts:
        return Parts(list(value), None)

    def create(self, cls: Any, head: Any) -> Any:
        return cls._make(head)


MODEL, QUERYSET, NAMED_ROW = ModelCopier(), QuerySetCopier(), NamedRowCopier()
COPIERS = {it.name: it for it in (MODEL, QUERYSET, NAMED_ROW)}


def copier_for(cls: type) -> Copier | None:
    if issubclass(cls, Model):
        return MODEL
    if issubclass(cls, QuerySet):
        return QUERYSET
    is_named_row = issubclass(cls, tuple) and cls.__module__ == "django.db.models.utils"
    return NAMED_ROW if is_named_row else None

"""Copies of SQLAlchemy's mapped objects and result rows."""

from functools import lru_cache, partial
from typing import Any

from sqlalchemy import inspect
from sqlalchemy.engine import Row, RowMapping, result_tuple
from sqlalchemy.orm import Mapper, make_transient_to_detached
from sqlalchemy.orm.attributes import set_committed_value
from sqlalchemy.orm.collections import collection_adapter

from tarry._cache.copies.copier import Copier, LazyQuery, NotLoaded, OnlyIdKnown, Parts

_INTERNAL = ("_sa_", "_AssociationProxy_")  # prefixes of what SQLAlchemy keeps in an instance


class MappedCopier(Copier):
    """The copy belongs to no session. It is detached, or transient if the original had no row."""

    name = "sqlalchemy.object"

    def schema(self, cls: Any) -> object:
        mapper = inspect(cls)
        return [
            sorted((it.key, type(it.columns[0].type).__name__) for it in mapper.column_attrs),
            sorted((it.key, it.mapper.class_.__name__, it.uselist) for it in mapper.relationships),
        ]

    def take_apart(self, value: Any) -> Parts:
        state = inspect(value)
        mapper, loaded = state.mapper, state.dict
        _require_columns(value, state)
        columns = {it.key: loaded[it.key] for it in mapper.column_attrs if it.key in loaded}
        related = {
            it.key: list(collection_adapter(loaded[it.key])) if it.uselist else loaded[it.key]
            for it in mapper.relationships
            if it.key in loaded
        }
        others = {
            name: item
            for name, item in loaded.items()
            if name not in mapper.attrs and not name.startswith(_INTERNAL)
        }
        return Parts(columns, [state.has_identity, related, others])

    def create(self, cls: Any, head: Any) -> Any:
        value = inspect(cls).class_manager.new_instance()
        vars(value).update(head)
        return value

    def finish(self, value: Any, state: Any) -> None:
        has_identity, related, others = state
        for name, item in related.items():
            set_committed_value(value, name, item)
        if has_identity:
            make_transient_to_detached(value)
        # As in Session.merge. The event runs reconstructors and restores the mutable column types.
        instance_state = inspect(value)
        instance_state.manager.dispatch.load(instance_state, None)
        vars(value).update(others)


def _require_columns(value: Any, state: Any) -> None:
    """A commit expires an object's columns, and a query for a base class leaves some out."""
    if state.persistent:
        missing = [
            it.key
            for it in state.mapper.column_attrs
            if it.key in state.expired_attributes and it.key not in state.dict and not it.deferred
        ]
        if missing:
            refresh = partial(state.session.refresh, value, missing)

            async def arefresh() -> None:
                if session := state.async_session:
                    await session.refresh(value, missing)
                else:
                    refresh()

            raise NotLoaded(LazyQuery(refresh, arefresh))
    elif state.expired:
        raise OnlyIdKnown(
            f"holds a {type(value).__name__} that has expired and has no session; "
            "load it after the commit, or use expire_on_commit=False"
        )


class RowCopier(Copier):
    """A `Row` or a `RowMapping`. The copy finds a column by its name or position."""

    name = "sqlalchemy.row"

    def take_apart(self, value: Any) -> Parts:
        is_row = isinstance(value, Row)
        names = [str(name) for name in (value._fields if is_row else value)]
        items = list(value if is_row else value.values())
        if len(names) != len(items):
            raise ValueError("each column needs a label")
        return Parts(None, [names, items])

    def create(self, cls: Any, head: Any) -> Any:
        return cls.__new__(cls)

    def fill(self, value: Any, state: Any) -> None:
        names, items = state
        value.__setstate__(_row_factory(tuple(names))(items).__getstate__())


_row_factory = lru_cache(256)(result_tuple)

MAPPED, ROW = MappedCopier(), RowCopier()
COPIERS = {it.name: it for it in (MAPPED, ROW)}


def copier_for(cls: type) -> Copier | None:
    if issubclass(cls, Row | RowMapping):
        return ROW
    return MAPPED if isinstance(inspect(cls, raiseerr=False), Mapper) else None

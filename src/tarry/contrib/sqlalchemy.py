"""SQLAlchemy: enqueue once a session commits, and pass mapped objects as arguments."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from enum import Enum
from typing import TYPE_CHECKING, Any, overload
from weakref import WeakKeyDictionary

from sqlalchemy import event, inspect
from sqlalchemy.orm import Mapper, Session, SessionTransaction, scoped_session
from sqlalchemy.util import await_only

from tarry._app import App
from tarry._errors import ConfigError, InvalidArgument
from tarry._jobs.api.call import Call
from tarry._jobs.api.run import CURRENT, Run
from tarry.contrib._after_commit import submission

if TYPE_CHECKING:  # importing it needs greenlet, which users of sync sessions may lack
    from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session

__all__ = ["enqueue_after_commit", "reference_models"]


def enqueue_after_commit(
    session: "Session | scoped_session[Any] | AsyncSession | async_scoped_session[Any]",
    /,
    *calls: Call[Any],
) -> None:
    """Enqueue calls when a session commits.

    Use this when the session's database is not the store. If it is the store, `connection=` is
    safer. A rollback drops the calls, and a savepoint's rollback drops those made inside it. If
    the store is down, `commit()` raises `StoreUnavailable` and the data stays committed.

    Args:
        session: A sync or async session, which may be scoped. Don't await this function.
        *calls: Calls from a task's `prepare()`.

    Raises:
        InvalidArgument: `session` is not a session, or a call is not valid or has `connection=`.

    Example:
        with sessions.begin() as session:
            enqueue_after_commit(session, confirm.prepare(booking))
    """
    given: Any = session() if hasattr(session, "session_factory") else session  # type: ignore[operator]
    plain = getattr(given, "sync_session", given)
    if not isinstance(plain, Session):
        raise InvalidArgument(
            f"enqueue_after_commit() takes a Session or AsyncSession, not {type(given).__name__}"
        )
    if not calls:
        return
    if _PendingCalls not in plain.info:
        plain.info[_PendingCalls] = _PendingCalls(plain)
    plain.info[_PendingCalls].add(plain, calls, is_async=plain is not given)


class _PendingCalls:
    """One session's calls, grouped by the transaction or savepoint in which they were made."""

    def __init__(self, session: Session) -> None:
        self._calls: dict[SessionTransaction, list[Call[Any]]] = {}
        self._committed: SessionTransaction | None = None
        self._is_async = False
        event.listen(session, "after_commit", self._commit)
        event.listen(session, "after_transaction_end", self._end)

    def add(self, session: Session, calls: tuple[Call[Any], ...], is_async: bool) -> None:
        submission([*calls, *(held[0] for held in self._calls.values())])
        self._is_async |= is_async
        self._calls.setdefault(_innermost(session) or session.begin(), []).extend(calls)

    def _commit(self, session: Session) -> None:
        self._committed = _innermost(session)

    def _end(self, session: Session, transaction: SessionTransaction) -> None:
        # Not in after_commit, where an error would leave the session half closed.
        committed, self._committed = self._committed, None
        calls = self._calls.pop(transaction, None)
        if not calls or committed is not transaction:
            return
        if outer := _innermost(session):
            self._calls.setdefault(outer, []).extend(calls)
        elif self._is_async:
            # The data is committed, so a request that is cancelled now must still enqueue.
            await_only(asyncio.shield(submission(calls).astore()))
        else:
            submission(calls).store()


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()


@overload
def reference_models(
    app: App, base: type, sessions: Callable[[], Session]
) -> Callable[[], Iterator[Session]]: ...
@overload
def reference_models(
    app: App, base: type, sessions: "Callable[[], AsyncSession]"
) -> "Callable[[], AsyncIterator[AsyncSession]]": ...
def reference_models(app: App, base: type, sessions: Callable[[], Any]) -> Callable[[], Any]:
    """Let tasks take SQLAlchemy models as arguments.

    A model is stored as its primary key. The job loads it again, and gets it detached.

    Args:
        app: The app whose tasks take the models.
        base: The declarative base. Every model under it counts, including those defined later.
        sessions: A `sessionmaker` or `async_sessionmaker`. With an async one, the tasks that take
            models must be `async def`.

    Returns:
        A provider for `tarry.Depends`. It gives a session that the job's models belong to. It
        closes that session, and never commits it.

    Raises:
        ConfigError: `sessions` is not callable.

    Example:
        get_session = reference_models(app, Base, sessions)

        @app.task
        def confirm(booking: Booking, session: Session = tarry.Depends(get_session)) -> None:
            booking.confirmed = True
            session.commit()
    """
    loader = _ModelLoader(getattr(sessions, "session_factory", sessions))

    def register(mapper: Mapper[Any], model: type) -> None:
        app.reference(model, dump=_primary_key, load=loader.for_mapper(mapper))

    for model in _class_tree(base):
        mapper: Mapper[Any] | None = inspect(model, raiseerr=False)
        if mapper:
            register(mapper, model)
    event.listen(base, "after_mapper_constructed", register, propagate=True)
    return loader.async_session if loader.is_async else loader.session


def _class_tree(base: type[Any]) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _class_tree(subclass)


def _primary_key(instance: Any) -> Any:
    state = inspect(instance)
    key = state.identity  # after a commit, reading the attributes would make a query
    if key is None and state.pending:
        key = state.mapper.primary_key_from_instance(instance)
    if key is None or any(part is None for part in key):
        return None
    parts = tuple(part.name if isinstance(part, Enum) else part for part in key)
    return parts if len(parts) > 1 else parts[0]


def _load_by_key(session: Session, mapper: Mapper[Any], key: Any) -> Any:
    parts = list(key) if isinstance(key, tuple) else [key]
    if len(parts) != len(mapper.primary_key):
        return None
    for index, column in enumerate(mapper.primary_key):
        if members := getattr(column.type, "enum_class", None):
            parts[index] = members.__members__.get(parts[index], parts[index])
    instance = session.get(mapper, tuple(parts))
    if instance is not None and type(instance) is not mapper.class_:
        session.refresh(instance)  # a subclass's columns cannot be loaded after it is detached
    return instance


class _ModelLoader:
    def __init__(self, sessions: Callable[[], Any]) -> None:
        if not callable(sessions):
            raise ConfigError(
                "reference_models() takes a sessionmaker or async_sessionmaker, "
                f"not {type(sessions).__name__}"
            )
        self._sessions = sessions
        self._loaded: WeakKeyDictionary[Run, list[Any]] = WeakKeyDictionary()
        self.is_async = hasattr(sessions(), "sync_session")  # a new session holds no connection

    def for_mapper(self, mapper: Mapper[Any]) -> Callable[[Any], Any]:
        def load(key: Any) -> Any:
            with self._sessions() as session:
                return self._remember(_load_by_key(session, mapper, key))

        async def aload(key: Any) -> Any:
            if (run := CURRENT.get(None)) and not run._task.is_async:
                # The load would run on a new event loop, where the pool's connections don't work.
                raise InvalidArgument(
                    f"{mapper.class_.__name__} is loaded by an async session, "
                    f"so {run.task} must be `async def`"
                )
            async with self._sessions() as session:
                return self._remember(await session.run_sync(_load_by_key, mapper, key))

        return aload if self.is_async else load

    def _remember(self, instance: Any) -> Any:
        if instance is not None and (run := CURRENT.get(None)):
            self._loaded.setdefault(run, []).append(instance)
        return instance

    def _attach(self, session: Any) -> None:
        run = CURRENT.get(None)
        for instance in self._loaded.pop(run, ()) if run else ():
            if inspect(instance).key not in session.identity_map:
                session.add(instance)

    def session(self) -> Iterator[Session]:
        with self._sessions() as session:
            self._attach(session)
            yield session

    async def async_session(self) -> "AsyncIterator[AsyncSession]":
        async with self._sessions() as session:
            self._attach(session)
            yield session

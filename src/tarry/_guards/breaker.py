"""A circuit breaker for the whole cluster."""

import functools
import logging
import os
from collections.abc import Callable, Coroutine
from contextlib import closing
from contextvars import ContextVar
from types import CoroutineType
from typing import Any, TypeVar, cast

import msgspec

from tarry._core.ids import new_id
from tarry._core.offload import Offload
from tarry._errors import CircuitOpen
from tarry._guards import breaker_record, rules
from tarry._guards.breaker_record import PREFIX, BreakerRecord, BreakerSettings, BreakerState
from tarry._guards.local_breakers import LocalBreaker, LocalBreakers, correct_if_needed
from tarry._guards.per_process import PerProcess

log = logging.getLogger("tarry")

F = TypeVar("F", bound=Callable[..., Any])

_RETRY_WHILE_PROBING = 1.0  # a probe may close the breaker at any moment


class _ProbeState:
    __slots__ = ("id", "pending", "pid", "seen")

    def __init__(self, probe_id: str, seen: float) -> None:
        self.id, self.seen, self.pending, self.pid = probe_id, seen, True, os.getpid()


class _GuardedCall(msgspec.Struct, eq=False):
    """One pass through a breaker. Calls nest, as when a task and its client share a breaker."""

    name: str
    outer: "_GuardedCall | None" = None
    seen: float = 0.0
    probe: _ProbeState | None = None
    owns_probe: bool = False
    counted: BaseException | None = None  # by a call inside this one
    ended: bool = False


# This is never reset, which would double its cost. Calls that have ended are skipped instead.
_latest: ContextVar[_GuardedCall | None] = ContextVar("tarry_breaker_call", default=None)


def _current_call() -> _GuardedCall | None:
    call = _latest.get()
    while call and call.ended:
        call = call.outer
    return call


def _find(call: _GuardedCall | None, name: str) -> _GuardedCall | None:
    while call and (call.ended or call.name != name):
        call = call.outer
    return call


class Breaker:
    """A circuit breaker for the whole cluster. Get one from `app.breaker`.

    Use it as a decorator, in `with` or `async with`, or as a task's `breaker=`. While it is open, a
    call raises `CircuitOpen` and does not run. If the store is down, each process counts its own
    failures.

    Example:
        central = app.breaker("central", failures=3, on=OSError)
        with central:
            fetch_name(7)
    """

    def __init__(
        self,
        breakers: PerProcess[LocalBreakers],
        offload: Offload,
        name: str,
        settings: BreakerSettings,
        is_failure: rules.Matcher,
    ) -> None:
        self.name = name
        self._breakers, self._offload = breakers, offload
        self._settings, self._is_failure = settings, is_failure
        self._last_probe: _GuardedCall | None = None

    def __call__(self, function: F) -> F:
        """Decorate any sync or async callable, so that each call goes through the breaker.

        Raises `ConfigError` for a generator function. Use `with` inside the generator instead.
        """

        # These don't use `with self`, which is slower.
        async def async_guarded(*args: Any, **kwargs: Any) -> Any:
            call = self._enter_if_closed() or await self._aenter()
            try:
                result = await function(*args, **kwargs)
            except BaseException as error:
                await self._aend(call, error)
                raise
            call.ended = True
            if call.probe:
                await self._aend(call, None)
            return result

        def guarded(*args: Any, **kwargs: Any) -> Any:
            call = self._enter_if_closed() or self._enter()
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                self._end(call, error)
                raise
            if type(result) is CoroutineType:  # from a lambda or a wrapper that looked sync
                self._end(call, GeneratorExit())  # counts as neither a success nor a failure
                return self._guard_coroutine(result)
            call.ended = True
            if call.probe:
                self._end(call, None)
            return result

        wrapper = async_guarded if rules.is_async(function, "a breaker") else guarded
        return cast(F, functools.wraps(function)(wrapper))

    async def _guard_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        with closing(coroutine):  # it never starts if the breaker has opened meanwhile
            async with self:
                return await coroutine

    def __enter__(self) -> None:
        """Run the block as one call through the breaker, or raise `CircuitOpen`."""
        if not self._enter_if_closed():
            self._enter()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._end(_find(_latest.get(), self.name) or self._entered_elsewhere(), error)

    async def __aenter__(self) -> None:
        """Run the block as one call through the breaker, or raise `CircuitOpen`."""
        if not self._enter_if_closed():
            await self._aenter()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._aend(_find(_latest.get(), self.name) or self._entered_elsewhere(), error)

    def state(self) -> BreakerState:
        """Read the state from the store: "closed", "open" or "half_open".

        Raises `StoreUnavailable` if the store is down.
        """
        store, key = self._breakers.core.store, PREFIX + self.name
        record, now = breaker_record.decode(store.read([key]).get(key)), store.now()
        return correct_if_needed(store, self.name, record, now).state(now)

    async def astate(self) -> BreakerState:
        """The async form of `state`, with the same result and errors."""
        return await self._breakers.core.offload(self.state)

    def reset(self) -> None:
        """Close the breaker in every process, and forget its failures.

        Raises `StoreUnavailable` if the store is down.
        """
        breakers, local = self._local()
        with local.mutex:
            breakers.transition_in_store(local, BreakerRecord.closed)

    async def areset(self) -> None:
        """The async form of `reset`, with the same result and errors."""
        await self._breakers.core.offload(self.reset)

    def _local(self) -> tuple[LocalBreakers, LocalBreaker]:
        breakers = self._breakers.get()
        local = breakers.by_name.get(self.name) or breakers.add(self.name)
        local.used = True
        return breakers, local

    def _enter_if_closed(self) -> _GuardedCall | None:
        """Begin a call if the breaker is known to be closed. This is the hot path."""
        local = self._breakers.get().by_name.get(self.name)
        if not (local and (record := local.record) and record.opened_at is None):
            return None
        local.used = True
        _latest.set(call := _GuardedCall(self.name, _current_call(), record.changed))
        return call

    def _enter(self) -> _GuardedCall:
        call = _GuardedCall(self.name, _current_call())
        if not self._admit_from_copy(call):
            self._admit(call)
        _latest.set(call)
        return call

    async def _aenter(self) -> _GuardedCall:
        import asyncio

        call = _GuardedCall(self.name, _current_call())
        if not self._admit_from_copy(call):
            try:
                await self._offload(self._admit, call)
            except asyncio.CancelledError:
                call.ended = True
                self._offload.submit(functools.partial(self._release_probe, call))
                raise
        _latest.set(call)
        return call

    def _end(self, call: _GuardedCall, error: BaseException | None) -> None:
        if report := self._work_at_end(call, error):
            report()

    async def _aend(self, call: _GuardedCall, error: BaseException | None) -> None:
        if report := self._work_at_end(call, error):
            import asyncio

            reported = self._offload.submit(report)
            if not isinstance(error, GeneratorExit):  # a coroutine being closed may not wait
                await asyncio.shield(asyncio.wrap_future(reported))

    def _admit_from_copy(self, call: _GuardedCall) -> bool:
        """Admit or refuse the call by this process's copy. False if only the store can tell."""
        breakers, local = self._local()
        record = local.record
        if record is None:
            return False
        call.seen = record.changed
        if record.opened_at is None:
            return True
        outer = _find(call.outer, self.name)
        if outer and (probe := outer.probe) and probe.pending and probe.seen == record.changed:
            call.probe = probe  # or a probe would be refused by its own breaker, for ever
            return True
        if record.blocked_for(now := breakers.now()):
            raise self._open_error(record, now)
        return False

    def _admit(self, call: _GuardedCall) -> None:
        breakers, local = self._local()
        with local.mutex:
            record = breakers.read(local)
            if call.ended or self._admit_from_copy(call):
                return
            probe, job = new_id(), self._breakers.core.current_job()
            record = breakers.transition(
                local, lambda r, now: r.with_probe(now, self._settings, probe, job)
            )
            call.seen = record.changed
            if record.probe == probe:
                call.probe, call.owns_probe = _ProbeState(probe, record.changed), True
                self._last_probe = call
            elif record.opened_at is not None:
                raise self._open_error(record, breakers.now())

    def _open_error(self, record: BreakerRecord, now: float) -> CircuitOpen:
        wait = record.blocked_for(now)
        return CircuitOpen(self.name, min(wait, _RETRY_WHILE_PROBING) if record.probe else wait)

    def _refused(self, error: BaseException) -> bool:
        """Whether this breaker's refusal is all that went wrong."""
        return all(
            isinstance(leaf, CircuitOpen) and leaf.breaker == self.name
            for leaf in rules.leaves(error)
        )

    def _entered_elsewhere(self) -> _GuardedCall:
        """Frameworks run the two halves of a generator dependency in separate contexts."""
        if self._last_probe and not self._last_probe.ended:
            return self._last_probe
        return self._enter_if_closed() or _GuardedCall(self.name)

    def _work_at_end(
        self, call: _GuardedCall, error: BaseException | None
    ) -> Callable[[], None] | None:
        """The store request that is needed at the end of a call, if any."""
        call.ended, probe = True, call.probe
        if probe and probe.pid != os.getpid():
            return None
        if error is not None and self._counts(error):
            if outer := _find(call.outer, self.name):
                outer.counted = error
            if call.counted is not None and _is_caused_by(error, call.counted):
                return None
            if probe:
                probe.pending = False
            return functools.partial(
                self._record_failure, call.seen, breaker_record.describe(error)
            )
        if probe is None or not probe.pending:
            return None
        if error is None:
            probe.pending = False
            return functools.partial(self._record_success, probe)
        return functools.partial(self._release_probe, call) if call.owns_probe else None

    def _counts(self, error: BaseException) -> bool:
        try:
            return self._is_failure(error)
        except Exception:
            log.exception("The `on` function of breaker %r failed", self.name)
            return True

    def _record_failure(self, seen: float, error: str) -> None:
        breakers, local = self._local()
        with local.mutex:
            # Of the many calls that fail together, those after the opening need no round trip.
            if breakers.read(local).changed <= seen:
                breakers.transition(
                    local, lambda r, t: r.after_failure(t, self._settings, seen, error)
                )

    def _record_success(self, probe: _ProbeState) -> None:
        breakers, local = self._local()
        with local.mutex:
            breakers.transition(
                local, lambda r, now: r.after_success(now, self._settings, probe.seen, probe.id)
            )

    def _release_probe(self, call: _GuardedCall) -> None:
        """The probe neither succeeded nor failed, so another call may probe at once."""
        breakers, local = self._local()
        with local.mutex:
            if call.owns_probe and (probe := call.probe):
                probe.pending = False
                breakers.transition(local, lambda record, _: record.without_probe(probe.id))

    def __repr__(self) -> str:
        return f"<Breaker {self.name!r}>"


def _is_caused_by(error: BaseException, origin: BaseException) -> bool:
    return any(origin in (e, e.__cause__, e.__context__) for e in (error, *rules.leaves(error)))

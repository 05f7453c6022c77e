"""A circuit breaker for the whole cluster."""

import functools
import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import msgspec

from tarry._core.ids import new_id
from tarry._core.offload import Offload
from tarry._errors import CircuitOpen
from tarry._guards import breaker_record, rules
from tarry._guards.breaker_record import PREFIX, BreakerRecord, BreakerState, Settings
from tarry._guards.circuits import Circuit, Circuits
from tarry._guards.local import Local

log = logging.getLogger("tarry")

F = TypeVar("F", bound=Callable[..., Any])

_WHILE_PROBING = 1.0  # a probe may close the breaker at any moment


class _Probe:
    __slots__ = ("id", "pending", "pid", "seen")

    def __init__(self, probe_id: str, seen: float) -> None:
        self.id, self.seen, self.pending, self.pid = probe_id, seen, True, os.getpid()


class _Call(msgspec.Struct, eq=False):
    """One pass through a breaker. Calls nest, as when a task and its client share a breaker."""

    name: str
    outer: "_Call | None" = None
    seen: float = 0.0
    probe: _Probe | None = None
    owns_probe: bool = False
    counted: BaseException | None = None  # by a call inside this one
    over: bool = False


# Never reset, which would double its cost: calls that are over are skipped instead.
_latest: ContextVar[_Call | None] = ContextVar("tarry_breaker_call", default=None)


def _under_way() -> _Call | None:
    call = _latest.get()
    while call and call.over:
        call = call.outer
    return call


def _find(call: _Call | None, name: str) -> _Call | None:
    while call and (call.over or call.name != name):
        call = call.outer
    return call


class Breaker:
    """A decorator, and a context manager for `with` and `async with`. It raises `CircuitOpen`."""

    def __init__(
        self,
        circuits: Local[Circuits],
        offload: Offload,
        name: str,
        settings: Settings,
        is_failure: rules.Matcher,
    ) -> None:
        self.name = name
        self._circuits, self._offload = circuits, offload
        self._settings, self._is_failure = settings, is_failure
        self._last_probe: _Call | None = None

    def __call__(self, function: F) -> F:
        # Spelled out rather than `with self`, which is slower.
        async def async_guarded(*args: Any, **kwargs: Any) -> Any:
            call = self._pass() or await self._aenter()
            try:
                result = await function(*args, **kwargs)
            except BaseException as error:
                await self._aend(call, error)
                raise
            call.over = True
            if call.probe:
                await self._aend(call, None)
            return result

        def guarded(*args: Any, **kwargs: Any) -> Any:
            call = self._pass() or self._enter()
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                self._end(call, error)
                raise
            call.over = True
            if call.probe:
                self._end(call, None)
            return result

        wrapper = async_guarded if rules.is_async(function, "a breaker") else guarded
        return cast(F, functools.wraps(function)(wrapper))

    def __enter__(self) -> None:
        if not self._pass():
            self._enter()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._end(_find(_latest.get(), self.name) or self._entered_elsewhere(), error)

    async def __aenter__(self) -> None:
        if not self._pass():
            await self._aenter()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._aend(_find(_latest.get(), self.name) or self._entered_elsewhere(), error)

    def state(self) -> BreakerState:
        """Ask the store: "closed", "open" or "half_open"."""
        store, key = self._circuits.core.store, PREFIX + self.name
        return breaker_record.decode(store.read([key]).get(key)).state(store.now())

    async def astate(self) -> BreakerState:
        return await self._circuits.core.offload(self.state)

    def reset(self) -> None:
        """Close it everywhere, and forget its failures."""
        circuits, circuit = self._circuit()
        with circuit.mutex:
            circuits.move_shared(circuit, BreakerRecord.closed)

    async def areset(self) -> None:
        await self._circuits.core.offload(self.reset)

    def _circuit(self) -> tuple[Circuits, Circuit]:
        circuits = self._circuits.get()
        circuit = circuits.by_name.get(self.name) or circuits.add(self.name)
        circuit.used = True
        return circuits, circuit

    def _pass(self) -> _Call | None:
        """Begin a call if the breaker is known to be closed. This is the hot path."""
        circuit = self._circuits.get().by_name.get(self.name)
        if not (circuit and (record := circuit.record) and record.opened_at is None):
            return None
        circuit.used = True
        _latest.set(call := _Call(self.name, _under_way(), record.changed))
        return call

    def _enter(self) -> _Call:
        call = _Call(self.name, _under_way())
        if not self._admit_here(call):
            self._admit(call)
        _latest.set(call)
        return call

    async def _aenter(self) -> _Call:
        import asyncio

        call = _Call(self.name, _under_way())
        if not self._admit_here(call):
            try:
                await self._offload(self._admit, call)
            except asyncio.CancelledError:
                call.over = True
                self._offload.submit(functools.partial(self._return_probe, call))
                raise
        _latest.set(call)
        return call

    def _end(self, call: _Call, error: BaseException | None) -> None:
        if report := self._report(call, error):
            report()

    async def _aend(self, call: _Call, error: BaseException | None) -> None:
        if report := self._report(call, error):
            import asyncio

            reported = self._offload.submit(report)
            if not isinstance(error, GeneratorExit):  # a coroutine being closed may not wait
                await asyncio.shield(asyncio.wrap_future(reported))

    def _admit_here(self, call: _Call) -> bool:
        """Admit or refuse the call by this process's copy. False if only the store can tell."""
        circuits, circuit = self._circuit()
        record = circuit.record
        if record is None:
            return False
        call.seen = record.changed
        if record.opened_at is None:
            return True
        outer = _find(call.outer, self.name)
        if outer and (probe := outer.probe) and probe.pending and probe.seen == record.changed:
            call.probe = probe  # or a probe would be refused by its own breaker, for ever
            return True
        if record.shut_for(now := circuits.now()):
            raise self._refusal(record, now)
        return False

    def _admit(self, call: _Call) -> None:
        circuits, circuit = self._circuit()
        with circuit.mutex:
            record = circuits.read(circuit)
            if call.over or self._admit_here(call):
                return
            probe = new_id()
            record = circuits.move(circuit, lambda r, now: r.with_probe(now, self._settings, probe))
            call.seen = record.changed
            if record.probe == probe:
                call.probe, call.owns_probe = _Probe(probe, record.changed), True
                self._last_probe = call
            elif record.opened_at is not None:
                raise self._refusal(record, circuits.now())

    def _refusal(self, record: BreakerRecord, now: float) -> CircuitOpen:
        wait = record.shut_for(now)
        return CircuitOpen(self.name, min(wait, _WHILE_PROBING) if record.probe else wait)

    def _refused(self, error: BaseException) -> bool:
        """Whether this breaker's refusal is all that went wrong."""
        return all(
            isinstance(leaf, CircuitOpen) and leaf.breaker == self.name
            for leaf in rules.leaves(error)
        )

    def _entered_elsewhere(self) -> _Call:
        """Frameworks run the two halves of a generator dependency in separate contexts."""
        if self._last_probe and not self._last_probe.over:
            return self._last_probe
        return self._pass() or _Call(self.name)

    def _report(self, call: _Call, error: BaseException | None) -> Callable[[], None] | None:
        """The blocking work that the end of a call brings, if any."""
        call.over, probe = True, call.probe
        if probe and probe.pid != os.getpid():
            return None
        if error is not None and self._counts(error):
            if outer := _find(call.outer, self.name):
                outer.counted = error
            if call.counted is not None and _stems_from(error, call.counted):
                return None
            if probe:
                probe.pending = False
            return functools.partial(self._fail, call.seen, breaker_record.describe(error))
        if probe is None or not probe.pending:
            return None
        if error is None:
            probe.pending = False
            return functools.partial(self._succeed, probe)
        return functools.partial(self._return_probe, call) if call.owns_probe else None

    def _counts(self, error: BaseException) -> bool:
        try:
            return self._is_failure(error)
        except Exception:
            log.exception("The `on` function of breaker %r failed", self.name)
            return True

    def _fail(self, seen: float, error: str) -> None:
        circuits, circuit = self._circuit()
        with circuit.mutex:
            # Of the many calls that fail together, those after the opening need no round trip.
            if circuits.read(circuit).changed <= seen:
                circuits.move(circuit, lambda r, t: r.after_failure(t, self._settings, seen, error))

    def _succeed(self, probe: _Probe) -> None:
        circuits, circuit = self._circuit()
        with circuit.mutex:
            circuits.move(
                circuit, lambda r, now: r.after_success(now, self._settings, probe.seen, probe.id)
            )

    def _return_probe(self, call: _Call) -> None:
        """The call proved nothing, so another may try at once."""
        circuits, circuit = self._circuit()
        with circuit.mutex:
            if call.owns_probe and (probe := call.probe):
                probe.pending = False
                circuits.move(circuit, lambda record, _: record.without_probe(probe.id))

    def __repr__(self) -> str:
        return f"<Breaker {self.name!r}>"


def _stems_from(error: BaseException, origin: BaseException) -> bool:
    return any(origin in (e, e.__cause__, e.__context__) for e in (error, *rules.leaves(error)))

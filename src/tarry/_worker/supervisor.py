"""Starts a worker's duties and children, and stops them in the order that loses nothing."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic, sleep

from tarry._core.paging import records
from tarry._errors import ConfigError, StoreUnavailable
from tarry._jobs import lifecycle, queues, timers
from tarry._jobs.change import INTERRUPT
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Duty, WorkerInfo
from tarry._jobs.outcomes import RunKey
from tarry._jobs.pruning import prune
from tarry._jobs.repair import Repairer
from tarry._stores.contract import JOBS_CHANNEL, State
from tarry._worker.children import ChildProcess, ChildThreads
from tarry._worker.claimer import Claimer
from tarry._worker.heartbeat import Heartbeat
from tarry._worker.killing import Reaper
from tarry._worker.loop import Loop
from tarry._worker.meter import Meter
from tarry._worker.pool import Pool
from tarry._worker.recorder import Recorder
from tarry._worker.rescue import Rescue
from tarry._worker.settings import Settings

log = logging.getLogger("tarry")

_PRUNE_EVERY = 5.0


class Supervisor:
    """Runs no job code. `command` starts a child process; with None, children are threads."""

    def __init__(self, engine: Engine, settings: Settings, command: Sequence[str] | None) -> None:
        self._engine, self._settings = engine, settings
        self._store = store = engine.core.store
        if command and not store.shared:
            raise ConfigError(
                f"{store.description} exists only inside one process, so `tarry worker` could not "
                "see its jobs. Use a sqlite:/// URL, or `with app.worker():`"
            )
        self._reaper = Reaper()
        spawn = (
            partial(ChildProcess, command, self._reaper)
            if command
            else partial(ChildThreads, engine)
        )
        self._heart = heart = Heartbeat(store, settings)
        self._recorder = recorder = Recorder(engine)
        self.meter = meter = Meter(store)
        self._pool = pool = Pool(engine, settings, recorder, meter, spawn, isolates=bool(command))
        self._claimer = claimer = Claimer(engine, settings, heart, pool, recorder, meter)

        loop = partial(Loop, store_reached_at=lambda: heart.reached_at)
        self._claiming = loop(Duty("claiming", claimer.step))
        self._recording = loop(Duty("recording", recorder.step))
        retrying = loop(Duty("recording locked jobs", recorder.retry_locked))
        self._caring = loop(Duty("watching children", self._care))
        self._interrupting = loop(Duty("interrupting", self._interrupt))
        self._beating = loop(Duty("heartbeat", heart.step))
        self._info = info = WorkerInfo(heart.id, settings.queues, settings.lease, settings.cron)
        upkeep = [
            Duty("rescue", Rescue(engine, heart, self._holds).step),
            Duty("repair", Repairer(engine).step),
            Duty("pruning", lambda: 0.05 if prune(engine) else _PRUNE_EVERY),
            Duty("activity", meter.report, close=self._report_last),
            Duty("timers", engine.timers.run_due, timers.CHANNEL),
            *(duty for feature in engine.features for duty in feature.duties(info)),
        ]
        self._upkeep = [loop(duty) for duty in upkeep]
        self._vital = [self._recording, retrying, self._caring, self._interrupting, self._beating]
        self._unlisten: list[Callable[[], None]] = []

        claimer.wake = pool.has_room = recorder.has_room = heart.renewed = self._claiming.wake
        recorder.has_work, pool.needs_care = self._recording.wake, self._caring.wake
        recorder.has_locked = retrying.wake
        heart.running = lambda: pool.held

    @property
    def id(self) -> str:
        return self._heart.id

    def start(self) -> None:
        try:
            self._heart.step()  # here, so that a wrong URL or password is raised to the caller
        except StoreUnavailable:
            if self._settings.burst:
                raise
        try:
            self._pool.care()
        except BaseException:
            self._heart.resign()
            raise
        self._unlisten.append(self._store.listen(JOBS_CHANNEL, self._hear))
        for loop in (*self._vital, self._claiming, *self._upkeep):
            if loop.duty.channel:
                self._unlisten.append(self._store.listen(loop.duty.channel, loop.wake))
            loop.start()
        settings = self._settings
        log.info(
            "Worker %s serves %s on %s with %d x %d slots",
            self.id, ", ".join(settings.queues) or "all queues", self._store.description,
            settings.processes, settings.threads,
        )  # fmt: skip

    def _hear(self, hint: str) -> None:
        if hint == INTERRUPT:
            self._interrupting.wake()
        else:
            self._claimer.hear(hint)

    def _holds(self, runs: set[RunKey]) -> set[RunKey]:
        # Asked in the order in which a run moves, so that one on its way is not missed.
        claiming = self._claimer.claiming
        held = self._pool.runs() | self._recorder.runs()
        return {run for run in runs if run[1] == claiming or run in held}

    def _care(self) -> float:
        self._reaper.check()
        return self._pool.care()

    def _interrupt(self) -> float:
        if self._pool.held:
            done = [
                record.key
                for record in records(self._store, lifecycle.interrupts(self.id))
                if not self._pool.interrupt((record.key.rpartition("/")[2], record.value.decode()))
            ]
            if done and not self._claimer.claiming:  # or the job may be on its way to a child
                self._store.transact(lambda tx: tx.deletes.update(done))
        return 0.5

    def _report_last(self) -> None:
        with contextlib.suppress(StoreUnavailable):
            self.meter.report()

    @property
    def load(self) -> tuple[int, int]:
        """The jobs that it holds, and its slots."""
        return self._pool.held, self._settings.slots

    @property
    def repairs(self) -> int:
        return self._engine.repairs

    def faults(self) -> list[str]:
        """What is wrong with this worker. Being busy is not a fault: its loops turn regardless."""
        patience = max(self._settings.lease, 2.0)
        loops = [self._beating, self._caring]
        loops += [] if self._heart.record.stopping else [self._claiming]
        loops += [] if self._recorder.is_idle() else [self._recording]
        faults = [
            f"{loop.duty.name} has stalled for {stalled:.0f} s"
            for loop in loops
            if (stalled := monotonic() - loop.succeeded_at) > patience
        ]
        return faults + ([self._pool.broken] if self._pool.broken else [])

    def check(self) -> None:
        if self._pool.broken:
            raise ConfigError(f"{self._pool.broken}; its error is in the log above")

    def _is_idle(self) -> bool:
        return not (self._claimer.claiming or self._pool.held) and self._recorder.is_idle()

    def has_drained(self) -> bool:
        """Whether nothing is ready or running, here or elsewhere, in the queues that it serves."""
        if not self._is_idle() or not self._engine.timers.run_due(follow_ups_too=True):
            return False
        if not all(feature.has_drained(self._info) for feature in self._engine.features):
            return False
        paused, served = queues.paused(self._store), self._settings.queues
        ready = self._store.poll().ready  # unlike the counts, without jobs of a newer release
        for queue, counts in self._store.count().items():
            if queue in (served or [queue]) and queue not in paused:
                if queue in ready:
                    self._claimer.hear(queue)
                if queue in ready or counts.get(State.RUNNING):
                    return False
        return self._is_idle()

    def stop(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Let jobs finish within the grace period, or until `hurry()`, and hand back the rest."""
        timeout, pool = self._store.timeout, self._pool
        self._heart.record.stopping = True
        for loop in (self._claiming, *self._upkeep):
            loop.stop()
        if pool.held:
            log.info("Stopping: %d jobs get %g s to finish", pool.held, self._settings.grace)

        def is_done() -> bool:
            pool.release_unadmitted()
            return hurry() or not (pool.held or self._claimer.claiming)

        _wait(is_done, self._settings.grace)
        pool.close()
        _wait(pool.is_empty, 10)
        deadline = monotonic() + timeout
        self._claiming.join(timeout)
        stored = _wait(self._recorder.is_idle, deadline - monotonic())
        for loop in self._vital:
            loop.stop()
        for unlisten in self._unlisten:
            unlisten()
        for loop in (*self._vital, *self._upkeep):
            loop.join(deadline - monotonic())
        self._reaper.close()
        try:
            if stored:
                self._heart.resign()
        except StoreUnavailable:
            stored = False
        if stored:
            log.info("Worker %s stopped", self.id)
        else:
            log.warning("Stopped without reaching the store; other workers will take the jobs back")


def _wait(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = monotonic() + timeout
    while not condition():
        if monotonic() >= deadline:
            return False
        sleep(0.005)
    return True

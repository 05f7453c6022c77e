"""A job's steps as one run knows them: those that were stored, and those that it has reached."""

import itertools
import threading
from contextvars import ContextVar
from typing import Any, TypeVar

from tarry._guards.rules import leaves
from tarry._jobs.api.run_state import RunState
from tarry._jobs.api.steps.step import Step
from tarry._jobs.api.steps.suspension import Operation, Suspension
from tarry._jobs.features.workflows import log, storage
from tarry._jobs.features.workflows.log import WorkflowMetadata
from tarry._jobs.model.control import Abort
from tarry._jobs.model.requests import ReadRecords
from tarry._jobs.model.steps import MAX_STEPS, StepEntry, StepKind
from tarry._stores.contract import State

E = TypeVar("E", bound=BaseException)

CURRENT_STEP: ContextVar[Any] = ContextVar("tarry.step", default=None)


class StepLog:
    def __init__(self, run: RunState) -> None:
        self.run, self.ids = run, (run._job.id, run._token)
        self.own = run._metadata.of(WorkflowMetadata)
        self.suspension = Suspension(run)
        self.restart: tuple[bytes, list[str]] | None = None  # the new payload, and its files
        self.counters: dict[str, bytes] = {}  # of children, as they were when the log was read
        self._stored: dict[str, tuple[int, StepEntry]] | None = None  # by name, once it is read
        if not self.own.listed and self.own.first == self.own.end:
            self._stored = {}
        self._lock = threading.Lock()
        self._reading: Any = None
        self._numbers = itertools.count(self.own.end)
        self._used: set[str] = set()
        self._repeats: dict[str, int] = {}
        self._stored_errors: list[tuple[BaseException, int]] = []

    def _read(self) -> Operation[None]:
        job_id = self.ids[0]
        counters = [log.counter_key(job_id, number) for number in self.own.open]
        records = (yield ReadRecords(*self.ids, log.keys(job_id, self.own) + counters)).records
        if any(log.value_key(job_id, name) not in records for name in self.own.listed):
            raise storage.lost(job_id)
        with self._lock:
            if self._stored is None:
                self.counters = {key: records[key] for key in counters if key in records}
                entries = log.entries(job_id, self.own, records.get).items()
                self._stored = {entry.name: (number, entry) for number, entry in entries}

    def drive(self, operation: Operation[Any]) -> Any:
        self.suspension.check_not_suspended()
        if self._stored is None:
            self.suspension.drive(self._read())
        return self.suspension.drive(operation)

    async def adrive(self, operation: Operation[Any]) -> Any:
        if self._stored is None:
            import asyncio

            self._reading = self._reading or asyncio.Lock()
            with self.suspension.busy():
                async with self._reading:  # so that concurrent steps share one read
                    if self._stored is None:
                        await self.suspension.adrive(self._read())
        return await self.suspension.adrive(operation)

    def check_outside_step(self, what: str) -> None:
        self.run._check_open()
        if (outer := CURRENT_STEP.get()) and outer.steps is self:
            raise Abort(
                f"{what} is inside step {outer.name!r}. A finished step is skipped as a whole, so "
                "it cannot contain another: move it out, or use a child job"
            )

    def repeat(self, step: Step) -> list[str]:
        """The names of the next `receive` of this name: the name, then name#2, and so on."""
        count = self._repeats[step.name] = self._repeats.get(step.name, 0) + 1
        return [name + f"#{count}" * (count > 1) for name in (step.name, *step.aliases)]

    def reach(self, names: list[str], kind: StepKind) -> tuple[int, StepEntry, bool]:
        """Return the step's number, its entry, and whether it is new. The first name is current."""
        name, stored = names[0], self._stored
        assert stored is not None
        self.check_outside_step(f"step {name!r}")
        with self._lock:
            if not self._used.isdisjoint(names):
                used = min(self._used.intersection(names))
                raise Abort(f"step {used!r} ran twice in one attempt: give each step its own name")
            found = next((stored[known] for known in names if known in stored), None)
            if found and found[1].kind != kind:
                if found[1].is_final:
                    raise Abort(
                        f"step {name!r} was stored by {found[1].kind}(), so {kind}() cannot use "
                        "its value: give the step a new name"
                    )
                found = None
            if found is None and len(stored) >= MAX_STEPS:
                raise Abort(
                    f"a job may have at most {MAX_STEPS:,} steps. For a longer loop, use restart()"
                )
            self._used.update(names)
            self.suspension.is_workflow |= kind != "step"
            if found:
                return *found, False
            stored[name] = new = next(self._numbers), StepEntry(name, kind, State.WAITING)
            return *new, True

    def release(self, names: list[str]) -> None:
        """A step that has raised may be tried again under its name."""
        self._used.difference_update(names)

    def stored_error(self, number: int, error: E) -> E:
        """Note an error that every retry of the job would get again."""
        self._stored_errors.append((error, number))
        return error

    def steps_behind(self, error: BaseException) -> list[int]:
        """The steps whose stored errors are in this one."""
        raised = set(map(id, leaves(error)))
        return [number for stored, number in self._stored_errors if id(stored) in raised]

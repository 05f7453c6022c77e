"""One call of `Run.step`: skipping it, or running its function and storing how that ended."""

import hashlib
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from tarry._codec.class_names import class_name, find_class
from tarry._core import checks
from tarry._core.logger import log
from tarry._errors import InvalidArgument, InvalidState, SoftTimeout, TarryError, TooLarge
from tarry._guards.rules import JobSignal, waits
from tarry._jobs.api.steps.run_log import CURRENT_STEP, StepLog
from tarry._jobs.api.steps.step import Step
from tarry._jobs.api.steps.suspension import Operation
from tarry._jobs.features import file_refs, tags
from tarry._jobs.features.workflows import log as step_log
from tarry._jobs.features.workflows import storage, values
from tarry._jobs.model.control import Abort, Retry, Snooze
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.requests import CheckWait, ReadRecords, SaveStep
from tarry._jobs.model.steps import StepEntry, Undo, Wait
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import NewJob, State


def undo_without_value(step: Step) -> Undo | None:
    if step.undo is None:
        return None
    settings, definition = step.undo._settings, step.undo._definition
    job = NewJob("", definition.name, settings.queue, settings.priority, b"", settings.owner)
    metadata = JobMetadata(settings.expires_at, settings.expires_in, definition.keep)
    metadata.hidden = definition.policy.hidden
    metadata.timeout, metadata.attempts = settings.timeout, settings.attempts
    metadata.tags = tags.with_inherited(settings.tags)
    job.metadata = metadata.dump()
    return Undo(job, next(iter(definition.signature.names)))


def undo_with_value(step: Step, value: object) -> Undo | None:
    undo = undo_without_value(step)
    if undo and step.undo:
        try:
            undo.job = step.undo.prepare(value)._job("")
        except (InvalidArgument, TooLarge) as error:  # the step has had its effect, and is stored
            log.error("The undo of step %r will fail if it is needed: %s", step.name, error)
    return undo


class RunningStep:
    """Use it as a context manager around the call of the step's function."""

    value: Any = None
    _completed = False  # `complete_step` has been called

    def __init__(self, steps: StepLog, step: Step, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise Abort(
                f"step {step.name!r} needs a function and its arguments, not the result of a call"
            )
        self.steps, self.name = steps, step.name
        self._step, self._function, self._core = step, function, steps.run._engine.core
        self._clock = steps.run._engine.clock
        self._names, self.has_undo = [step.name, *step.aliases], step.undo is not None

    def begin(self) -> Operation[bool]:
        """Return whether the function has to run. If not, `value` is the stored one."""
        self._number, self._entry, is_new = self.steps.reach(self._names, "step")
        entry = self._entry
        if entry.state is State.SUCCEEDED:
            self.value = yield partial(self._decode, entry)
            return False
        if entry.is_final:
            self.steps.release(self._names)
            raise self.steps.stored_error(self._number, _rebuilt_error(entry))
        entry.name = self.name
        if entry.state is State.WAITING and not is_new:
            yield from self._wait_for_backoff()
        return (yield from self._start())

    def _wait_for_backoff(self) -> Operation[None]:
        request = CheckWait(*self.steps.ids, self._number, self._entry)
        while (entry := (yield request).entry).state is State.WAITING:
            yield Wait(self._number, self.name, "step", entry.until)

    def _start(self) -> Operation[bool]:
        while self.has_undo and self.steps.run._cancelled:  # it would only be undone at once
            yield Wait(self._number, self.name, "step", delay=0)
        self._entry.state, self._entry.until = State.RUNNING, None
        self._began = self._clock.now()
        self.steps.suspension.step_began(self._number, self.has_undo)
        self.steps.suspension.link.tell_if_slow(self, self._progress_request)
        return True

    def end(self) -> None:
        """Call it after each attempt, once that is stored or has failed to be."""
        self.steps.suspension.step_ended(self._number)

    def __enter__(self) -> None:
        self._outer = CURRENT_STEP.set(self)

    def __exit__(self, *_: object) -> None:
        CURRENT_STEP.reset(self._outer)
        self.steps.suspension.link.forget(self)

    @property
    def idempotency_key(self) -> str:
        if self._entry.key:
            return self._entry.key
        # By its first name, so that a rename does not change it.
        parts = self.steps.ids[0], self.steps.own.generation, (*self._step.aliases, self.name)[0]
        return str(uuid.UUID(bytes=hashlib.sha256(repr(parts).encode()).digest()[:16], version=4))

    def _request(self, entry: StepEntry, **more: Any) -> SaveStep:
        age = self._clock.now() - self._began
        return SaveStep(*self.steps.ids, self._number, entry, age, **more)

    def _progress_request(self) -> SaveStep:
        undo = undo_without_value(self._step)
        return self._request(replace(self._entry, key=self.idempotency_key, undo=undo))

    def _success_request(self, value: object) -> SaveStep:
        data = values.encode(self._core, self.name, self._function, value)
        entry = StepEntry(self.name, value=self._core.cipher.seal(data))
        entry.failures, entry.undo = self._entry.failures, undo_with_value(self._step, value)
        return self._request(entry, files=file_refs.mentioned(data))

    def _decode(self, entry: StepEntry) -> Any:
        codec = values.codec_for(self._core.codec, self._function)
        return values.decode(self._core, self.name, codec, entry.value or b"")

    def returned(self, value: object) -> Operation[Any]:
        if not self._completed:
            yield (yield partial(self._success_request, value))
            return value
        if (entry := (yield from self._read_committed())) is None:
            self.steps.release(self._names)
            raise InvalidState(
                f"step {self.name!r} called complete_step(), but returned without a commit"
            )
        return (yield partial(self._decode, entry))

    def _read_committed(self) -> Operation[StepEntry | None]:
        job_id = self.steps.ids[0]
        keys = [step_log.entry_key(job_id, self._number), step_log.value_key(job_id, self.name)]
        records = (yield ReadRecords(*self.steps.ids, keys)).records
        entry = step_log.decode(records[keys[0]]) if keys[0] in records else None
        if entry is None or entry.state is not State.SUCCEEDED:
            return None
        return replace(entry, value=entry.value or records.get(keys[1]))

    def raised(self, error: BaseException) -> Operation[bool]:
        """Store the error. Return whether the step has another attempt of its own."""
        entry, number = self._entry, self._number
        if not isinstance(error, Exception) or isinstance(error, Snooze):
            self.steps.release(self._names)
            return False
        if self._completed and (committed := (yield from self._read_committed())):
            entry.state, entry.value = committed.state, committed.value
            self.steps.release(self._names)
            return False
        entry.key, entry.failures = self.idempotency_key, entry.failures + 1
        entry.state, entry.error = State.FAILED, replace(Failure.of(error), attempt=entry.failures)
        has_attempts = self._step.attempts is not None and self._uses_own_attempts(error)
        backoff = self._backoff(error) if has_attempts else None
        if backoff is not None:
            entry.state = State.WAITING
            log.warning(
                "%s %s: step %r will retry in %.3g s: %s", self.steps.run._task.name,
                self.steps.ids[0], self.name, backoff, checks.printable(str(entry.error)),
            )  # fmt: skip
        else:
            self.steps.release(self._names)
            if has_attempts:
                entry.error_class = class_name(type(error))
                self.steps.stored_error(number, error)
        # After `complete_step`, the caller's open transaction may hold the job.
        if has_attempts or not self._completed:
            request = self._request(replace(entry), backoff=backoff)
            yield request if has_attempts else partial(self._try_to_store, request)
        self._completed = False
        return backoff is not None

    def _try_to_store(self, request: SaveStep) -> None:
        """The entry is only for operators, so the step's own error matters more than ours."""
        try:
            self.steps.suspension.link.ask(request)
        except TarryError as error:
            log.debug("Could not store the error of step %r: %s", self.name, error)

    def retry(self) -> Operation[bool]:
        yield from self._wait_for_backoff()
        return (yield from self._start())

    def _uses_own_attempts(self, error: Exception) -> bool:
        """False for what concerns the whole job."""
        breaker = self.steps.run._task.policy.breaker
        is_signal = isinstance(error, JobSignal | SoftTimeout) and not isinstance(error, Retry)
        return not (is_signal or (breaker and breaker._refused(error)))

    def _backoff(self, error: Exception) -> float | None:
        policy, failures = self.steps.run._task.policy, self._entry.failures
        if not (isinstance(error, Retry) or policy.retries(error)):
            return None
        asked = error.delay if isinstance(error, Retry) else None
        if asked is None and self._step.backoff is not None:
            asked = checks.seconds(waits(self._step.backoff)(failures), "backoff's result")
        return policy.retry_in(failures, self._step.attempts, asked)

    def completion(self, result: object) -> tuple[Callable[[JobTransaction], None], list[str]]:
        """What stores the step in the caller's transaction, and the records that it reads."""
        if self._completed:
            raise InvalidState(f"step {self.name!r} has already called complete_step()")
        self.steps.suspension.link.forget(self)
        request, engine = self._success_request(result), self.steps.run._engine

        def decide(tx: JobTransaction) -> None:
            if isinstance(answer := storage.apply(engine, tx, request), TarryError):
                raise answer

        self._completed = True
        return decide, [step_log.entry_key(request.id, request.number)]


def _rebuilt_error(entry: StepEntry) -> Exception:
    """An error of the stored class and text, so that the same `except` clause catches it again."""
    failure, kind = entry.error or Failure("", ""), find_class(entry.error_class or "")
    if kind and issubclass(kind, Exception):
        members = {"__str__": lambda _: failure.message, "__module__": kind.__module__}
        try:
            same: type[Exception] = type(kind.__name__, (kind,), members)
            error = same.__new__(same)  # without `__init__`, whose arguments are unknown
            error.args = (failure.message,)
        except Exception:
            log.debug("Could not make an error of the class %s", entry.error_class, exc_info=True)
        else:
            return error
    return Abort(f"step {entry.name!r} has used all its attempts: {failure}")

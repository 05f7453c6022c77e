"""The items of a bulk task's run, inside the child."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec.structs import replace

from tarry._errors import InvalidState
from tarry._jobs.api.run import CURRENT, Run
from tarry._jobs.model import payload
from tarry._jobs.model.control import Retry
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.runtime.error_privacy import DECODE_ERRORS, mark_decode_error
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tarry._stores.contract import Claimed, Success


class Items:
    """`returned` and `raised` are what `execute` makes of a single job's value or error."""

    def __init__(
        self,
        run: Run,
        returned: Callable[[Run, object], Success | Outcome],
        raised: Callable[[Run, BaseException], Outcome],
    ) -> None:
        self._run, self._returned, self._raised = run, returned, raised
        self._members: list[Claimed] = []  # those that were decoded
        self._values: list[Any] = []
        self._outcome = Outcome(run.id, run._token, OutcomeKind.SUCCEEDED)

    def decode(self) -> list[Any]:
        decode = self._run._task.signature.decode
        for member in self._run._job.members:
            try:
                self._add(member, decode(self._args(member)))
            except DECODE_ERRORS as error:
                self._fail_to_decode(member, error)
        return self._values

    async def adecode(self) -> list[Any]:
        decode = self._run._task.signature.adecode
        for member in self._run._job.members:
            try:
                self._add(member, await decode(self._args(member)))
            except DECODE_ERRORS as error:
                self._fail_to_decode(member, error)
        return self._values

    def _args(self, member: Claimed) -> msgspec.Raw:
        return payload.unpack(self._run._engine.core, member.payload).args

    def _add(self, member: Claimed, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        self._members.append(member)
        self._values += arguments[0] or arguments[1].values()

    def _fail_to_decode(self, member: Claimed, error: Exception) -> None:
        mark_decode_error(error)
        with self._as_its_own_run(member) as run:
            self._outcome.item_outcomes.append(self._raised(run, error))

    @contextmanager
    def _as_its_own_run(self, member: Claimed) -> Iterator[Run]:
        """So that logs and error reports name the item's job."""
        run = Run(self._run._engine, member, self._run._token, self._run._report)
        reset = CURRENT.set(run)
        try:
            yield run
        finally:
            CURRENT.reset(reset)

    def check(self, results: object) -> None:
        count = len(self._members)
        if not (results is None or (isinstance(results, list | tuple) and len(results) == count)):
            got = len(results) if isinstance(results, list | tuple) else type(results).__name__
            raise InvalidState(
                f"{self._run._task.function.__name__}() must return None, or a list with one "
                f"result for each of its {count} items. It returned {got}"
            )

    def succeeded(self, results: Any) -> Outcome:
        run, outcome = self._run, self._outcome
        null = run._engine.core.cipher.seal(b"null")
        keeps = {
            data: max(run._task.policy.keep, JobMetadata.load(data).min_keep)
            for data in {member.metadata for member in self._members}
        }
        for member, result in zip(
            self._members, results or [None] * len(self._members), strict=True
        ):
            if result is None:
                outcome.item_successes.append(
                    Success(member.id, run._token, null, keeps[member.metadata])
                )
            elif isinstance(result, Exception):
                with self._as_its_own_run(member) as own:
                    outcome.item_outcomes.append(self._raised(own, result))
            else:
                ended = self._returned(Run(run._engine, member, run._token, run._report), result)
                if isinstance(ended, Success):
                    outcome.item_successes.append(ended)
                else:
                    outcome.item_outcomes.append(ended)
        return outcome

    def failed(self, outcome: Outcome) -> Outcome:
        """The supervisor gives each item its own backoff, unless the function named a delay."""
        error, policy = self._run._error, self._run._task.policy
        asked = getattr(error, "delay", None) if isinstance(error, Retry) else None
        for member in self._members if asked is not None else ():
            delay = policy.retry_job_in(member.attempt, JobMetadata.load(member.metadata), asked)
            self._outcome.item_outcomes.append(replace(outcome, id=member.id, delay=delay))
        outcome.item_outcomes = self._outcome.item_outcomes
        return outcome

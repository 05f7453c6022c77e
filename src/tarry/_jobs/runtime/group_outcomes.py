"""From the outcome of a bulk task's run to the outcomes of its items."""

from msgspec.structs import replace

from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.runtime.outcome import Outcome, OutcomeKind
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Claimed, Success

_CRASHES = (OutcomeKind.SUSPECTED, OutcomeKind.CRASHED)
_ERRORS = (OutcomeKind.FAILED, OutcomeKind.TIMED_OUT)


def of_items(
    engine: Engine, group: Claimed, outcome: Outcome
) -> tuple[list[Success], list[Outcome]]:
    """An item without an outcome of its own shares that of the run."""
    successes, outcomes = outcome.item_successes, outcome.item_outcomes
    done = {success.id for success in successes} | {own.id for own in outcomes}
    shared = replace(outcome, item_successes=[], item_outcomes=[])
    if outcome.kind in _CRASHES and len(group.members) > 1:
        # They run again in halves, and no crash counts until an item is alone.
        half = (len(group.members) + 1) // 2
        shared = Outcome("", outcome.token, OutcomeKind.RELEASED, crash_group=1, group_size=half)
    policy, rest = engine.tasks[group.task].policy, []
    delays: dict[tuple[int, bytes], float | None] = {}  # equal items stay together, without jitter
    for member in [member for member in group.members if member.id not in done]:
        rest.append(own := replace(shared, id=member.id))
        own.never_started &= member.id == group.id  # only the leader was admitted
        if own.kind in _ERRORS and own.delay is not None:
            if (kind := (member.attempt, member.metadata)) not in delays:
                delays[kind] = policy.retry_job_in(
                    member.attempt, JobMetadata.load(member.metadata)
                )
            own.delay = delays[kind]
        if own.kind is OutcomeKind.TIMED_OUT and member.id != group.id:
            own.kind = OutcomeKind.FAILED  # so that a breaker counts one timeout
    return successes, outcomes + rest

"""Storing the successes of jobs that use features, without reading those jobs.

The worker knows each job's metadata from its claim. The store ends the jobs whose metadata is still
the same, and the features' hooks run in the same transaction. Any other job is refused, and goes
through `complete.record`.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tarry._errors import StoreUnavailable
from tarry._jobs.features import logs
from tarry._jobs.model.metadata import JobMetadata, ProgressReport, feature_field_names
from tarry._jobs.runtime import handoff
from tarry._jobs.runtime.complete import Logs
from tarry._jobs.runtime.handoff import Handoff
from tarry._jobs.runtime.outcome import RunKey
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature, Phase
from tarry._jobs.state.queues import PAUSED
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Claimed, Ending, Finishing, RecordLocked, State, Success

log = logging.getLogger("tarry")


class _Plan(NamedTuple):
    """What follows from one value of the metadata. Many jobs of a batch can share it."""

    metadata: JobMetadata
    features: list[Feature]
    records: list[str]
    next_jobs: list[str]
    next_wait_queues: list[str]


class SuccessBatch:
    """Sorts successes by the way in which they can be stored.

    `claimed` has the jobs with metadata, by id. A report in `progress` is stored with its success,
    and so are a few `lines` of its log.
    """

    def __init__(
        self,
        engine: Engine,
        successes: Sequence[Success],
        claimed: Mapping[str, Claimed],
        progress: Mapping[RunKey, ProgressReport],
        lines: Logs | None = None,
    ) -> None:
        self._engine, self._lines = engine, lines or {}
        self.plain: list[Success] = []  # for `Store.finish`
        self.general: list[Success] = []  # for `complete.record`
        self.batched: dict[str, Success] = {}  # for `store`
        self.next_queues: set[str] = set()  # where these successes may make other jobs ready
        self._endings: list[Ending] = []
        self._hooked: list[tuple[Claimed, Success, _Plan]] = []
        self._plans: dict[bytes, _Plan | None] = {}
        self._features: dict[tuple[str, ...], list[Feature] | None] = {}
        self._with_progress: dict[tuple[bytes, ProgressReport], bytes] = {}
        if not (claimed or progress or lines or any(success.attachment for success in successes)):
            self.plain += successes
            return
        for success in successes:
            self._add(success, claimed.get(success.id), progress.get((success.id, success.token)))

    def _add(self, success: Success, job: Claimed | None, report: ProgressReport | None) -> None:
        stored = success.metadata or (job.metadata if job else b"")
        if stored not in self._plans:
            self._plans[stored] = self._plan(stored)
        plan = self._plans[stored]
        changed = self._metadata_with(stored, report) if report else None
        if chunks := self._lines and self._lines.get((success.id, success.token)):
            metadata = JobMetadata.load(changed or stored)
            plan = plan if logs.add_to_tail(metadata, success.token, chunks) else None
            changed = plan and metadata.dump()
        if plan is None or success.id in self.batched or (success.attachment and not job):
            self.general.append(success)
        elif plan.features or plan.metadata.has_records or changed or success.attachment:
            self.batched[success.id] = success
            self._endings.append(
                Ending(success.id, success.token, success.result, success.keep, stored, changed)
            )
            if job and (plan.features or success.attachment):
                self._hooked.append((job, success, plan))
                if plan.next_jobs or plan.next_wait_queues:
                    self.next_queues.add(job.queue)
        else:
            self.plain.append(success)

    def _plan(self, stored: bytes) -> _Plan | None:
        metadata, names = JobMetadata.load(stored), feature_field_names(stored)
        if names not in self._features:
            found = [f for f in self._engine.features if not f.batched_fields.isdisjoint(names)]
            known = all(any(name in f.batched_fields for f in found) for name in names)
            self._features[names] = found if known else None
        if (features := self._features[names]) is None or metadata.changes_at_success:
            return None
        plan = _Plan(metadata, features, [], [], [])
        for feature in features:
            plan.records.extend(feature.records_read(metadata, Phase.FINISH))
            plan.next_jobs.extend(feature.next_jobs(metadata))
            plan.next_wait_queues.extend(feature.next_wait_queues(metadata))
        return plan

    def _metadata_with(self, stored: bytes, report: ProgressReport) -> bytes:
        if (stored, report) not in self._with_progress:
            metadata = JobMetadata.load(stored)
            metadata.progress = report
            self._with_progress[stored, report] = metadata.dump()
        return self._with_progress[stored, report]

    def store(self, offer: Handoff | None = None) -> list[Success]:
        """Store the `batched` successes, and return those that were refused.

        Jobs that they make ready may be claimed for `offer` in the same transaction.
        """
        plans = [plan for _, _, plan in self._hooked]
        finishing = Finishing(self._endings)
        if offer:
            released = [name for plan in plans for name in plan.next_wait_queues]
            finishing.waiters = Counter(released[: offer.room])
            finishing.queues = {offer.queue: PAUSED + offer.queue}

        readers = self._engine.features_with(Feature.on_attachment)

        def decide(tx: JobTransaction) -> tuple[set[str], list[LoadedJob]]:
            for claimed, success, plan in self._hooked:
                if success.id in tx.raw.finished:
                    job = LoadedJob.unread(claimed, success.token, plan.metadata, State.SUCCEEDED)
                    for feature in readers if success.attachment else ():
                        feature.on_attachment(tx, job, success.attachment)
                    for feature in plan.features:
                        feature.on_release(tx, job)
                    for feature in plan.features:
                        feature.on_end(tx, job)
            return tx.raw.finished, handoff.take(self._engine, tx, offer) if offer else []

        try:
            finished, taken = self._engine.transact(
                decide,
                [job_id for plan in plans for job_id in plan.next_jobs],
                [key for plan in plans for key in plan.records],
                skip_locked=True,
                finishing=finishing,
                payloads=offer is not None,
            )
        except RecordLocked:  # `complete.record` finds out which of them can go on
            return list(self.batched.values())
        except StoreUnavailable:
            raise
        except Exception:  # the same, and it reports the error of the job that causes it
            log.debug("Storing %d successes one by one", len(self.batched), exc_info=True)
            return list(self.batched.values())
        if offer:
            offer.taken = taken
        return [success for job_id, success in self.batched.items() if job_id not in finished]

"""Bugs that the first release had. `--bug NAME` puts one back, to show that it is found."""

from unittest import mock

from tarry._jobs.api.enqueue import Chain, add_job
from tarry._jobs.features.batches import Batches
from tarry._jobs.features.limits import LimitEnforcement
from tarry._jobs.features.upstream import UpstreamMetadata
from tarry._worker.supervisor import claimer
from tarry._worker.supervisor.rescuer import Rescuer


def _link_only_to_the_previous_job(chain, tx):
    jobs = []

    def link(job):
        job.metadata.of(UpstreamMetadata).after[:0] = [previous.id for previous in jobs[-1:]]

    for call, job_id in zip(chain.calls, chain.ids, strict=True):
        jobs.append(add_job(chain.engine, tx, call, job_id, link))
    return jobs


BUGS = {
    "lost-claim": mock.patch.object(Rescuer, "_release_forgotten", return_value=None),
    "paused-queue": mock.patch.object(LimitEnforcement, "_unblock_unserved", return_value=60),
    "duplicate-link": mock.patch.object(Chain, "decide", _link_only_to_the_previous_job),
    "pruned-members": mock.patch.object(Batches, "pinned", return_value=set()),
    "early-admission": mock.patch.object(claimer, "waits_for_process", return_value={}),
}

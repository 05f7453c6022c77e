"""The same app with fencing switched off, to show that the checker can fail."""

from tarry._jobs.state.transaction import LoadedJob
from tarry._stores.contract import State
from tests.chaos.worker import app

# Any run may write to a running job. The store's fast path has a fence of its own, but a write that
# it refuses is tried again through this method.
LoadedJob.held_by = lambda job, token: job.row.state is State.RUNNING

__all__ = ["app"]

"""The features of jobs. Each is a subclass of `Feature` in one module, registered below."""

from collections.abc import Callable

from tarry._jobs.features import (
    batches,
    breakers,
    deferred_hooks,
    early_pruning,
    file_refs,
    limits,
    on_failure,
    steps,
    unique,
    unknown_tasks,
    upstream,
)
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature

# Hooks are called in this order. Limits come after every feature that can make a job wait,
# because they keep room only for jobs that are ready.
FEATURES: list[Callable[[Engine], Feature]] = [
    breakers.BreakerWaits,
    unknown_tasks.UnknownTasks,
    file_refs.FileReferences,
    unique.UniqueKeys,
    batches.Batches,
    upstream.UpstreamJobs,
    limits.Limits,
    steps.Steps,
    on_failure.FailureCallbacks,
    deferred_hooks.DeferredHooks,
    early_pruning.EarlyPruning,
]

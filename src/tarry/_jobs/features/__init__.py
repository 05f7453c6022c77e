"""The features of jobs. Each is a subclass of `Feature` in one module, registered below."""

from collections.abc import Callable

from tarry._jobs.features import (
    at_most_once,
    batches,
    breakers,
    callbacks,
    catalog,
    deferred_hooks,
    early_pruning,
    fair,
    file_refs,
    groups,
    keys,
    limits,
    logs,
    ordered,
    tags,
    unique,
    unknown_tasks,
    upstream,
)
from tarry._jobs.features.workflows.feature import WorkflowChildren, Workflows
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.transaction import PLACEMENT_RULES

# Hooks are called in this order. Limits come after every feature that can make a job wait,
# because they reserve slots only for jobs that are ready. Features that note a start come after
# the limits, which can still refuse the job.
FEATURES: list[Callable[[Engine], Feature]] = [
    breakers.BreakerWaits,
    unknown_tasks.UnknownTasks,
    file_refs.FileReferences,
    keys.JobKeys,
    tags.JobTags,
    logs.JobLogs,
    batches.Batches,
    upstream.UpstreamJobs,
    ordered.OrderedJobs,
    fair.Fairness,
    groups.BulkGroups,
    limits.LimitEnforcement,
    unique.UniqueKeys,
    at_most_once.AtMostOnce,
    Workflows,
    WorkflowChildren,
    callbacks.Callbacks,
    deferred_hooks.DeferredHooks,
    early_pruning.EarlyPruning,
    catalog.TaskCatalog,
]

# A job takes a fair turn only once its order lets it run.
PLACEMENT_RULES[:] = [ordered.place, fair.place]

"""The invariants. A check yields once for each thing that it checks: what is wrong, or nothing."""

from functools import partial

from tests.chaos.checks import (
    cache,
    cron,
    effects,
    fencing,
    flows,
    health,
    isolation,
    jobs,
    limits,
    locks,
    options,
    sharing,
    steps,
    workflows,
)
from tests.chaos.settings import REDIS_KINDS

_NEED_SQL = {
    "a stale completion is refused": partial(fencing.refused, "completion"),
    "an effect appears exactly once": effects.once,
    "a job commits with its producer's data": effects.with_data,
}
_NEED_SQL_SERVER = {"other jobs finish while a transaction is open": isolation.outcomes_stored}
_NEED_SERVER = {"open connections serve when no more are allowed": isolation.open_connections_used}
CHECKS = {
    "an acknowledged job is stored": jobs.acknowledged,
    "an enqueue stores all its jobs or none": jobs.atomic,
    "a job ends as its runs did": jobs.ended,
    "a success keeps its last progress": jobs.progress_kept,
    "a success keeps its tags and its log": jobs.tags_and_logs_kept,
    "a job runs again only for a reason": jobs.rerun,
    "a delayed job doesn't start early": jobs.on_time,
    "a stale result is refused": partial(fencing.refused, "result"),
    "a stale failure is refused": partial(fencing.refused, "failure"),
    "stale progress is refused": partial(fencing.refused, "progress"),
    "a stale step is refused": partial(fencing.refused, "step"),
    **_NEED_SQL,
    **_NEED_SQL_SERVER,
    **_NEED_SERVER,
    "a full concurrency limit holds": limits.concurrency,
    "a rate limit holds": limits.rate,
    "a unique key has one job at a time": limits.unique,
    "a job with a key and on_crash=fail starts once": options.charged_once,
    "ordered jobs keep their order": sharing.ordered,
    "a group fits its size": sharing.groups,
    "no key stays stuck": limits.freed,
    "a dependant runs after its upstream jobs": flows.ordered,
    "a batch's callback runs once, when due": flows.callbacks,
    "a finished step doesn't run again": steps.resumed,
    "a workflow's finished step is undone once, when due": workflows.undone,
    "a signal is neither lost nor taken twice": workflows.signals_kept,
    "a workflow has one set of children": workflows.children_once,
    "a cron tick has exactly one job": cron.one_job,
    "a lock's token is above the last": locks.tokens_grow,
    "a lock has one live holder": locks.exclusive,
    "a cached read sees an invalidation in time": partial(cache.fresh, "relaxed"),
    "a strict read sees an invalidation at once": partial(cache.fresh, "strict"),
    "a late load doesn't undo an invalidation": partial(cache.fresh, "slow_load"),
    "no process dies or raises unexpectedly": health.no_unexpected_errors,
}


def checks_for(kind):
    """The checks that apply to this kind of store."""
    left_out = {"sqlite": _NEED_SERVER | _NEED_SQL_SERVER}
    left_out |= dict.fromkeys(REDIS_KINDS, _NEED_SQL | _NEED_SQL_SERVER)
    return {name: check for name, check in CHECKS.items() if name not in left_out.get(kind, ())}

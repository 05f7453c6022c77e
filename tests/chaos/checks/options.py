"""A key names one job, and a job with on_crash="fail" is never started again."""

from tests.chaos.history import grouped


def charged_once(history):
    for order, runs in grouped(history.runs_by_task["charge"], lambda r: r.facts["order"]).items():
        jobs = {run.job for run in runs}
        yield len(runs) > 1 and f"order {order} was charged {len(runs)} times, by the jobs {jobs}"

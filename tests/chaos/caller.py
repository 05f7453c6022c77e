"""A process with one long transaction: `python -m tests.chaos.caller NAME commit|rollback`.

It enqueues two unique jobs. While they run, one transaction enqueues a dependant of the first and a
duplicate of the second. The gates NAME-begin and NAME-end tell it when to begin and to end that.
"""

import contextlib
import sys

from tests.chaos.journal import note
from tests.chaos.work.base import OUTAGES, PlannedError, Request, database
from tests.chaos.work.flows import dependant
from tests.chaos.work.limits import unique_job
from tests.support.cluster import wait_at


def main(name, ending):
    # Two jobs, because a worker that skips a locked job would never reach its locked key.
    pair, keys = Request("unique", 2), [f"{name}-upstream", f"{name}-original"]
    held, _ = pair.enqueue(
        [pair.call(unique_job, k, "succeed", name, queue="faults") for k in keys]
    )
    wait_at(f"{name}-begin")
    join, duplicate = Request("join", 1, after=[held.id], booked=True), Request("unique", 1)
    with contextlib.suppress(PlannedError):
        with database().transaction() as connection:
            database().insert("bookings", join.name)
            follower = dependant.using(owner=join.name, after=[held], connection=connection)
            twin = unique_job.using(owner=duplicate.name, connection=connection)
            jobs = [follower.enqueue(), twin.enqueue(keys[1])]
            note("transaction_open", name=name)
            wait_at(f"{name}-end")
            if ending == "rollback":
                raise PlannedError("roll back")
        join.acknowledge(jobs[:1])
        duplicate.acknowledge(jobs[1:])
    note("transaction_ended", name=name)


if __name__ == "__main__":
    with contextlib.suppress(*OUTAGES):
        main(*sys.argv[1:])

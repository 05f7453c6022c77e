"""Jobs that outlive their lease on purpose, and then try every kind of write."""

import contextlib

import tarry
from tests.chaos.journal import note
from tests.chaos.work.base import DATABASE, OUTAGES, complete, running, step, task
from tests.support.cluster import is_open
from tests.support.waiting import until


def wait_for_takeover(name, takeover, meanwhile=lambda: None):
    """Return True when another run has this job, or False when the takeover has ended."""
    note("awaiting_takeover", run=name, job=tarry.current().id, takeover=takeover)
    until(lambda: meanwhile() or is_open(name) or is_open(takeover), timeout=600)
    return is_open(name)


@task()
def late_writer(takeover: str, ending: str) -> str:
    with running() as name:
        if wait_for_takeover(name, takeover):
            note("write", run=name, kind="progress")
            tarry.current().progress(1, 1, name)
            with contextlib.suppress(tarry.LeaseLost, *OUTAGES):
                step(name, "late")
            if ending == "failure":
                raise tarry.Abort(name)
        if ending == "completion" and DATABASE:
            complete(name)
        return name

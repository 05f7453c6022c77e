"""Jobs that outlive their lease on purpose, and then try every kind of write."""

import contextlib

import tarry
from tests.chaos.journal import note
from tests.chaos.work.base import DATABASE, OUTAGES, complete, running, step, task
from tests.support.cluster import is_open
from tests.support.waiting import until


def superseded(name, contest, meanwhile=lambda: None):
    """Wait for the verdict: True if another run has the job now, False if the contest is over."""
    note("contend", run=name, job=tarry.current().id, contest=contest)
    until(lambda: meanwhile() or is_open(name) or is_open(contest), timeout=600)
    return is_open(name)


@task()
def contested(contest: str, ending: str) -> str:
    with running() as name:
        if superseded(name, contest):
            note("write", run=name, kind="progress")
            tarry.current().progress(1, 1, name)
            with contextlib.suppress(tarry.LeaseLost, *OUTAGES):
                step(name, "late")
            if ending == "failure":
                raise tarry.Abort(name)
        if ending == "completion" and DATABASE:
            complete(name)
        return name

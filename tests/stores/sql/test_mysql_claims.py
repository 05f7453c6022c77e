"""A claim on MySQL takes several statements, and a job can change between any two of them."""

import itertools

import pytest

from tarry._stores.contract import FORMAT, State
from tests.stores.contract.helpers import claim, get, job_id, new

pytestmark = pytest.mark.stores("mysql")


def interrupted(program, before, action):
    """Run each statement on its own, and call `action` ahead of the one at place `before`."""
    rows = None
    for place in itertools.count():
        try:
            statement = program.send(rows)
        except StopIteration as stop:
            return stop.value
        if place == before:
            action()
        rows = yield statement._replace(wait=True)


@pytest.mark.parametrize("min_format", [FORMAT, FORMAT + 1], ids=["known", "too new"])
def test_a_job_that_is_marked_during_a_claim(store, monkeypatch, min_format):
    def mark(tx):
        if job := tx.jobs.get(job_id(plain)):  # unless the claim has locked it
            job.min_format = min_format
            tx.save(job)

    def mark_now():
        store.transact(mark, jobs=[job_id(plain)], skip_locked=True)

    def claim_program(*arguments):
        return interrupted(original(*arguments), place, mark_now)

    original = store._sql.claim
    monkeypatch.setattr(store._sql, "claim", claim_program)
    for place in itertools.count():
        marked, plain, queue = 2 * place, 2 * place + 1, f"q{place}"
        store.insert([new(marked, queue=queue, min_format=FORMAT), new(plain, queue=queue)])
        claimed = claim(store, queue=queue)
        job = get(store, plain)
        if job.min_format > FORMAT:
            assert (claimed, job.state) == ([marked], State.READY)
        else:
            assert claimed == [marked, plain]
        if job.min_format == 1:  # from here on, the claim has the job first
            break
    assert place > 3

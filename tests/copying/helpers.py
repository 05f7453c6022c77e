from tarry._copying import contents, moves
from tarry._core.paging import job_pages, records
from tarry._stores.contract import JobFilter, State


def quiet(*_):
    pass


def store_of(app):
    return app._core.store


def copy(source, target, progress=quiet, **options):
    """The result, and what both stores had changed."""
    conflicts = []
    result = moves.copy(store_of(source), store_of(target), progress, conflicts.append, **options)
    return result, conflicts


def everything(app):
    """All that must be equal in a copy. It is read without the code that copies."""
    store = store_of(app)
    ids = [job.id for page in job_pages(store, JobFilter()) for job in page]
    jobs = store.get(ids)
    for job in jobs.values():
        job.state = State.READY if job.state is State.SCHEDULED else job.state
    return jobs, {
        record.key: (record.value, record.expires)
        for record in records(store, "")
        if not record.key.startswith(contents.LEFT_BEHIND)
        and not record.value.startswith(b"copy: ")
        and (record.expires is None or record.expires > store.now() + 600)
    }


def whenever(activity, action, times=None, at_end=False):
    """A progress callback that acts each time an activity begins, or else when it ends."""
    last, calls = None, 0

    def progress(now, done, total):
        nonlocal last, calls
        if now == activity and (done == total if at_end else now != last) and calls != times:
            calls += 1
            action()
        last = now

    return progress

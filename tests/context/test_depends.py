import asyncio
import functools
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Annotated

import pytest

import tarry
from tarry.testing import drain

pytestmark = pytest.mark.logic


def twin(app, is_async, provider):
    """A task that returns its dependency, or fails if asked to."""

    def work(fail: bool = False, value: object = tarry.Depends(provider)):
        if fail:
            raise OSError("no paper")
        return value

    async def awork(fail: bool = False, value: object = tarry.Depends(provider)):
        return work(fail, value)

    return app.task(awork if is_async else work, attempts=1)


def decorated(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def providers(log):
    def opened(name="db"):
        log.append("open")
        try:
            yield name
        except OSError:
            log.append("rollback")  # and no raise, as people often write it
        else:
            log.append("commit")

    async def aopened():
        with contextmanager(opened)() as name:
            yield name

    @dataclass  # and so not hashable
    class Pool:
        def __call__(self):
            yield from opened()

    return {
        "generator": opened,
        "contextmanager": contextmanager(opened),
        "decorated": decorated(opened),
        "partial": functools.partial(opened, "db"),
        "object": Pool(),
        "async generator": aopened,
        "async contextmanager": asynccontextmanager(aopened),
    }


FORMS = [(form, a) for form in providers([]) for a in (False, True) if a or "async" not in form]


@pytest.mark.parametrize(("form", "is_async"), FORMS)
def test_a_provider_cleans_up_and_cannot_hide_the_failure(local, form, is_async):
    log = []
    task = twin(local, is_async, providers(log)[form])
    good, bad = task.enqueue(), task.enqueue(fail=True)
    drain(local)
    assert good.result() == "db"
    with pytest.raises(tarry.JobFailed, match="no paper"):
        bad.result()
    assert log == ["open", "commit", "open", "rollback"]


def test_functions_classes_and_coroutines_provide_values(local):
    async def fetch():
        return "token"

    @local.task
    async def work(a=tarry.Depends(dict), b=tarry.Depends(fetch), c=tarry.Depends(lambda: 3)):
        return [a, b, c]

    job = work.enqueue()
    drain(local)
    assert job.result() == [{}, "token", 3]


def test_a_provider_runs_once_a_job_and_closes_after_those_that_need_it(local):
    log = []

    def get_db():
        yield object()
        log.append("db")

    def get_repository(db=tarry.Depends(get_db)):
        yield db
        log.append("repository")

    @local.task
    def work(repository=tarry.Depends(get_repository), db=tarry.Depends(get_db)) -> bool:
        return repository is db

    jobs = [work.enqueue(), work.enqueue()]
    drain(local)
    assert [job.result() for job in jobs] == [True, True]
    assert log == ["repository", "db"] * 2


def test_a_commit_that_fails_in_the_clean_up_fails_the_job(local):
    def get_db():
        yield "db"
        raise OSError("could not commit")

    job = twin(local, False, get_db).enqueue()
    drain(local)
    with pytest.raises(tarry.JobFailed, match="could not commit"):
        job.result()


def test_an_async_job_that_times_out_still_cleans_up(local):
    log = []

    async def get_db():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            log.append("closed")

    @local.task(timeout=0.01, attempts=1)
    async def work(db=tarry.Depends(get_db)) -> None:
        await asyncio.Event().wait()

    work.enqueue()
    assert drain(local)[0].errors[0].type == "TimeoutError"
    assert log == ["closed"]


def test_a_plain_call_resolves_what_it_is_not_given(local):
    log = []
    provider = providers(log)["generator"]
    task, atask = twin(local, False, provider), twin(local, True, provider)
    assert (task(value="fake"), log) == ("fake", [])
    assert (task(), asyncio.run(atask())) == ("db", "db")
    assert log == ["open", "commit"] * 2


def test_a_dependency_is_no_argument(local):
    task = twin(local, False, dict)
    for enqueue in (
        lambda: task.enqueue(value={}),
        lambda: task.enqueue(False, {}),
        lambda: local.send(task.name, {"value": {}}),
    ):
        with pytest.raises(tarry.InvalidArgument, match="'value' is supplied when the job runs"):
            enqueue()


def test_what_cannot_be_resolved_is_refused_when_the_task_is_defined(local):
    import fastapi

    def annotated(db: Annotated[dict, tarry.Depends(dict)]): ...

    def from_fastapi(db=fastapi.Depends(dict)): ...

    for function in (annotated, from_fastapi):
        with pytest.raises(tarry.ConfigError, match=r"`db: T = tarry.Depends\(provider\)`"):
            local.task(function)
    with pytest.raises(tarry.ConfigError, match="make it `async def`"):
        twin(local, False, providers([])["async generator"])
    with pytest.raises(tarry.ConfigError, match="takes a function"):
        tarry.Depends({})

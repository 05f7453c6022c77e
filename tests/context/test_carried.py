import asyncio
import threading
from contextvars import Context, ContextVar
from dataclasses import dataclass
from uuid import UUID, uuid4

import pytest

import tarry
from tarry.testing import drain, inline

pytestmark = pytest.mark.logic

user, tenant, request_id = ContextVar("user"), ContextVar("tenant"), ContextVar("request_id")


def request(values, action):
    """Do something as a request would: in a context of its own."""

    def handle():
        for variable, value in values.items():
            variable.set(value)
        return action()

    return Context().run(handle)


@dataclass
class Account:
    id: int
    name: str


@pytest.mark.integration
def test_values_reach_the_job_and_the_jobs_that_it_enqueues(app):
    app.carry(user, int)
    app.carry(tenant, UUID)
    seen = []

    @app.task
    async def second() -> None:
        seen.append((user.get(), tenant.get()))

    @app.task
    def first() -> None:
        seen.append((user.get(), tenant.get()))
        second.enqueue()

    north = uuid4()
    request({user: 7, tenant: north}, first.enqueue)
    drain(app)
    assert seen == [(7, north)] * 2


@pytest.mark.parametrize("is_async", [False, True])
def test_nothing_leaks_into_the_next_job_on_a_thread(local, is_async):
    local.carry(user, int)

    def look():
        seen = [user.get(None), request_id.get(None), threading.get_ident()]
        user.set(99)
        request_id.set("left behind")
        return seen

    async def alook():
        return look()

    task = local.task(alook if is_async else look)
    jobs = [request({user: 7}, task.enqueue), task.enqueue(), request({user: 8}, task.enqueue)]

    def serve():
        with local.worker(threads=1):
            return [job.result(30) for job in jobs]

    results = request({user: 1, request_id: "the worker's own"}, serve)
    assert [result[:2] for result in results] == [[7, None], [None, None], [8, None]]
    assert len({result[2] for result in results}) == 1


def test_an_inline_job_sees_only_what_is_carried_and_changes_nothing(local):
    local.carry(user, int)

    @local.task
    def look():
        seen = [user.get(), request_id.get(None)]
        user.set(99)
        return seen

    with inline(local):
        got = request({user: 7, request_id: "r1"}, lambda: (look.enqueue().result(), user.get()))
    assert got == ([7, None], 7)


def test_every_way_to_enqueue_carries_and_so_do_retries_and_callbacks(local):
    local.carry(user, int)
    seen = []

    @local.task(name="look")
    def look() -> None:
        seen.append(user.get())

    @local.task(attempts=2, on_failure=lambda status: look())
    def fail() -> None:
        look()
        raise OSError

    def enqueue_all():
        local.send("look")
        asyncio.run(look.aenqueue())
        local.chain(look.prepare(), look.prepare())
        local.batch([look.prepare()], then=look.prepare())
        fail.enqueue()

    request({user: 7}, enqueue_all)
    drain(local, retry_now=True)
    assert seen == [7] * 9


def test_a_call_keeps_the_values_of_the_moment_it_was_prepared(local):
    local.carry(user, int)
    look = local.task(lambda: user.get())
    call = request({user: 7}, look.prepare)
    [job] = request({user: 8}, lambda: local.enqueue_many([call]))
    drain(local)
    assert job.result() == 7


def test_carried_values_separate_unique_jobs_unless_told_not_to(local):
    local.carry(user, int)
    local.carry(request_id, str, key=False)
    export = local.task(lambda: None, unique=True)
    visits = [{user: 7, request_id: "a"}, {user: 7, request_id: "b"}, {user: 8}, {}]
    assert [request(v, export.enqueue).duplicate for v in visits] == [False, True, False, False]


def test_a_value_of_the_wrong_type_is_refused_by_name(local):
    local.carry(user, int)
    with pytest.raises(tarry.InvalidArgument, match="carried 'user'"):
        request({user: "seven"}, local.task(lambda: None).enqueue)
    assert local.counts() == {}


def test_carried_values_are_limited_together(local):
    local.carry(user, str)
    local.carry(tenant, str)
    with pytest.raises(tarry.TooLarge, match="carried"):
        request({user: "x" * 600_000, tenant: "y" * 600_000}, local.task(lambda: None).enqueue)


def test_only_distinctly_named_context_variables_can_be_carried(local):
    local.carry(user, int)
    with pytest.raises(tarry.ConfigError, match="two carried variables are named 'user'"):
        local.carry(ContextVar("user"), int)
    with pytest.raises(tarry.ConfigError, match="takes a ContextVar"):
        local.carry(threading.local(), int)


@pytest.mark.stores("sqlite")
def test_a_deploy_may_drop_a_variable_but_a_changed_type_fails_the_job(app, url, namespace):
    app.carry(user, str)
    app.carry(tenant, str)
    dropped = request({tenant: "north"}, lambda: app.send("look"))
    changed = request({user: "ann"}, lambda: app.send("look"))
    newer = tarry.App(url, namespace=namespace)
    newer.carry(user, int)
    newer.task(lambda: tenant.get(None), name="look")
    drain(newer)
    newer.close()
    assert dropped.result() is None
    with pytest.raises(tarry.JobFailed, match="carried 'user'"):
        changed.result()


@pytest.fixture(params=["sync load", "async load"])
def accounts(local, request):
    rows = {1: "Ann"}

    def load(id: int):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()  # it may block
        return Account(id, rows[id]) if id in rows else None

    async def aload(id: int):
        return await asyncio.to_thread(load, id)

    local.reference(Account, dump=lambda a: a.id, load=aload if "async" in request.param else load)
    local.carry(user, Account)
    return rows


@pytest.mark.parametrize("is_async", [False, True])
def test_references_are_loaded_afresh_as_arguments_and_as_carried_values(local, accounts, is_async):
    def greet(others: list[Account]) -> list[str]:
        return [user.get().name, *(other.name for other in others)]

    async def agreet(others: list[Account]) -> list[str]:
        return greet(others)

    task, ann = local.task(agreet if is_async else greet), Account(1, "Ann")
    job = request({user: ann}, lambda: task.enqueue([ann]))
    accounts[1] = "Anne"
    drain(local)
    assert job.result(0) == ["Anne", "Anne"]


@pytest.mark.parametrize("carried", [False, True])
@pytest.mark.parametrize(("missing", "state"), [("fail", "failed"), ("skip", "cancelled")])
def test_a_row_that_is_gone_ends_the_job_at_once(local, accounts, missing, state, carried):
    @local.task(missing=missing)
    def greet(account: Account | None) -> str:
        return "ran"

    gone = Account(2, "Bo")
    job = request({user: gone} if carried else {}, lambda: greet.enqueue(None if carried else gone))
    [status] = drain(local, retry_now=True)
    assert status.state == state
    why = status.reason or status.errors[0].message
    assert ("'user'" if carried else "'account'") in why
    assert "no longer exists" in why

    accounts[2] = "Bo"
    job.replay()
    drain(local)
    assert job.result() == "ran"


def test_a_load_that_raises_is_retried(local):
    answers = [OSError("the database is down"), Account(1, "Ann")]

    def load(id: int):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    local.reference(Account, dump=lambda account: account.id, load=load)

    @local.task(missing="skip")
    def greet(account: Account) -> str:
        return account.name

    job = greet.enqueue(Account(1, "Ann"))
    drain(local, retry_now=True)
    assert (job.result(), job.status().attempt) == ("Ann", 2)


def test_skip_does_not_hide_a_missing_reference_that_the_task_itself_meets(local):
    @local.task(missing="skip", attempts=1)
    def work() -> None:
        raise tarry.MissingReference("another job's result is gone")

    work.enqueue()
    assert drain(local)[0].state == "failed"

"""What can be cached: decorated functions, partials, methods, factories and endpoints."""

import asyncio
import dataclasses
import functools
import inspect
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, Header, Query, Request
from fastapi.testclient import TestClient

import tarry
from tests.cache.helpers import wait_for_loads

pytestmark = pytest.mark.logic


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def indirect(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return functools.partial(function, *args, **kwargs)()

    return wrapper


def blocking(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return asyncio.run(function(*args, **kwargs))

    return wrapper


def session_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


def session_by_name(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        kwargs.setdefault("session", "session")
        return function(*args, **kwargs)

    return wrapper


def reads_position(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        assert args[0]
        return function(*args, **kwargs)

    return wrapper


def reads_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        assert kwargs["dept"]
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("decorator", [logged, indirect])
def test_a_plain_wrapper_over_an_async_function_is_awaited(make_app, tmp_path, db, decorator):
    def declare():
        @make_app(f"sqlite:///{tmp_path}/cache.db").cached(60)
        @decorator
        async def doctors(dept: str) -> str:
            return db.read()

        return doctors

    async def main(one, other):
        assert [await one("a"), await one("a"), await other("a")] == ["old"] * 3
        assert len(db.reads) == 1
        db.value = "new"
        await other.ainvalidate("a")
        assert await other("a") == "new"
        db.value = "newer"
        assert await declare().arefresh("a") == await declare()("a") == "newer"

    asyncio.run(main(declare(), declare()))


def test_a_wrapper_that_runs_the_coroutine_itself_stays_sync(memory, db):
    @memory.cached(60)
    @blocking
    async def doctors(dept: str) -> str:
        return db.read()

    assert (doctors("a"), doctors("a"), db.reads) == ("old", "old", ["old"])


SHAPES = {
    "supplies the first": lambda cached, f: cached(session_first(lambda s, dept: f(s, dept))),
    "supplies a keyword": lambda cached, f: cached(
        session_by_name(lambda dept, session: f(session, dept))
    ),
    "replaces a default": lambda cached, f: cached(
        session_by_name(lambda dept, session=None: f(session, dept))
    ),
    "reads a position": lambda cached, f: cached(reads_position(lambda dept: f("session", dept))),
    "reads a keyword": lambda cached, f: cached(reads_keyword(lambda dept: f("session", dept))),
    "partial": lambda cached, f: cached(functools.partial(f, "session")),
    "above ours": lambda cached, f: logged(cached(lambda dept: f("session", dept))),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_decorators_and_partials(memory, clock, db, shape):
    cached = memory.cached(60, stale=60)
    doctors = SHAPES[shape](cached, lambda session, dept: f"{session} {dept} {db.read()}")
    assert [doctors(dept="a"), doctors("a"), doctors("b")] == [f"session {it} old" for it in "aab"]
    assert len(db.reads) == 2
    db.value = "new"
    doctors.invalidate("a")
    assert doctors("a") == "session a new"
    clock.advance(61)
    assert doctors("b") == "session b old"
    wait_for_loads(memory)
    assert doctors("b") == "session b new"


def test_lru_cache_and_callable_objects(memory, db):
    class Doctors:
        def __call__(self, dept):
            return db.read()

    @functools.lru_cache(0)
    def wards(dept):
        return db.read()

    for cached in map(memory.cached(60), (Doctors(), wards)):
        assert cached("a") == cached(dept="a") == "old"
    assert len(db.reads) == 2


def test_class_methods_have_an_entry_for_each_class_in_either_order(memory, clock, db):
    class Base:
        @classmethod
        @memory.cached(60, stale=60)
        def below(cls, dept):
            return f"{cls.__name__} {db.read()}"

        @memory.cached(60, stale=60)
        @classmethod
        def above(cls, dept):
            return f"{cls.__name__} {db.read()}"

        @memory.cached(60)
        @staticmethod
        def static(dept):
            return dept

    class Sub(Base): ...

    assert Sub().static("a") == "a"
    assert not [name for name in vars(Base) if "tarry" in name]
    for name in ("below", "above"):
        db.value, base, sub = "old", getattr(Base, name), getattr(Sub(), name)
        assert [base("a"), sub("a"), base("a"), sub("a")] == ["Base old", "Sub old"] * 2
        db.value = "new"
        sub.invalidate("a")
        assert (base("a"), sub("a")) == ("Base old", "Sub new")
        assert base.refresh("a") == base("a") == "Base new"
        db.value = "newer"
        clock.advance(61)
        assert sub("a") == "Sub new"
        wait_for_loads(memory)
        assert sub("a") == "Sub newer"


def test_self_is_part_of_the_key_if_it_can_be_stored(memory):
    @dataclasses.dataclass
    class Ward:
        beds: int

        @memory.cached(60)
        def free(self, taken):
            return self.beds - taken

    memory.codec(Ward, dump=lambda ward: ward.beds, load=Ward)

    class Repository:
        @memory.cached(60)
        def count(self): ...

    assert [Ward(5).free(1), Ward(7).free(1)] == [4, 6]
    with pytest.raises(tarry.InvalidArgument, match=r'ignore=\["self"\]'):
        Repository().count()


def test_a_decorator_above_a_method_sees_that_it_is_async(memory):
    class Repository:
        @memory.cached(60, ignore="self")
        async def count(self): ...

    assert inspect.iscoroutinefunction(vars(Repository)["count"])


def test_a_factory_may_run_twice_but_not_with_other_values(memory):
    def factory(factor):
        @memory.cached(60)
        def scale(x):
            return x * factor

        return scale

    assert factory(2)(5) == factory(2)(5) == 10
    with pytest.raises(tarry.ConfigError, match="two cached functions are named"):
        factory(3)
    square, cube = (lambda x: x**2), (lambda x: x**3)
    memory.cached(60)(square)
    with pytest.raises(tarry.ConfigError, match="two cached functions are named"):
        memory.cached(60)(cube)


def test_a_fastapi_endpoint_is_keyed_by_the_dependencies_that_it_does_not_ignore(memory, db):
    def session():
        yield object()

    def tenant(x_tenant: Annotated[str, Header()]):
        return x_tenant

    api = FastAPI()

    @api.get("/doctors")
    @memory.cached(60, ignore=["request", "session"])
    async def doctors(
        request: Request,
        tenant: Annotated[str, Depends(tenant)],
        page: int = Query(1),
        session=Depends(session),
    ) -> str:
        return f"{tenant} {page} {db.read()}"

    @api.get("/wards")
    @memory.cached(60)
    def wards(session=Depends(session)): ...

    with TestClient(api) as client:

        def get(tenant):
            return client.get("/doctors", headers={"x-tenant": tenant}).json()

        assert [get("a"), get("b"), get("a")] == ["a 1 old", "b 1 old", "a 1 old"]
        db.value = "new"
        doctors.invalidate(tenant="a")
        assert [get("a"), get("b")] == ["a 1 new", "b 1 old"]
        with pytest.raises(tarry.InvalidArgument, match=r'ignore=\["session"\]'):
            client.get("/wards")

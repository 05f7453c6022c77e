"""Keys, values, carried context, the local tier and bad input."""

import asyncio
import contextvars
import dataclasses
import enum
import gc
import inspect
import math
import tracemalloc
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pytest

import tarry
from tarry._core.paging import records
from tarry.testing import isolated
from tests.cache.helpers import stats, wait_for_loads

pytestmark = pytest.mark.logic


class Dept(enum.Enum):
    CARDIO = "cardio"


@dataclasses.dataclass(frozen=True)
class Doctor:
    id: int
    since: date = date(2030, 1, 31)


@dataclasses.dataclass(frozen=True)
class Ward:
    beds: list[int]


def test_equal_calls_share_a_key(memory):
    loads = []

    @memory.cached(60)
    def find(dept: Dept, fee: Decimal = Decimal(1), *, tags: dict[str, int] | None = None) -> int:
        loads.append(1)
        return len(loads)

    assert find(Dept.CARDIO) == find(dept=Dept.CARDIO, tags=None) == 1
    assert find(Dept.CARDIO, Decimal("1.00")) == 1
    assert find(Dept.CARDIO, tags={"a": 1, "b": 2}) == find(Dept.CARDIO, tags={"a": 1, "b": 2}) == 2


@pytest.mark.parametrize("options", [{}, {"strict": True}])
def test_different_calls_never_share_a_key(memory, options):
    @memory.cached(60, **options)
    def show(type, /, key=None, *rest, **named) -> str:
        return repr((type, key, rest, named))

    @memory.cached(60, **options)
    def moment(at: datetime, flags: tuple[int | bool, ...] = ()) -> str:
        return repr((at, flags))

    calls = [
        ((1,), {}), ((True,), {}), (("1",), {}), ((None,), {}), (([1],), {}), (([True],), {}),
        (("a:b", "c"), {}), (("a", "b:c"), {}), ((1, None, 2), {}), ((1, None, True), {}),
        ((1, None, "a", 2), {}), ((1,), {"a": 2}), ((1,), {"type": 2}), ((1,), {"a": True}),
    ]  # fmt: skip
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    moments = [
        (noon,),
        (noon.astimezone(timezone(timedelta(hours=7))),),
        (noon, (1,)),
        (noon, (True,)),
    ]
    for _ in range(3):
        for args, kwargs in calls:
            assert show(*args, **kwargs) == show.__wrapped__(*args, **kwargs)
        for args in moments:
            assert moment(*args) == moment.__wrapped__(*args)


def test_calls_that_a_template_spells_alike_still_get_their_own_values(memory):
    @memory.cached(60, key="pair:{a}:{b}")
    def pair(a: str, b: str) -> list[str]:
        return [a, b]

    for _ in range(3):
        assert (pair("x:y", "z"), pair("x", "y:z")) == (["x:y", "z"], ["x", "y:z"])


def test_templates_take_attributes_enums_and_long_text(memory, db):
    @memory.cached(60, tags=["doctor:{doctor.id}", "dept:{dept}", "{{text}}:{text}"])
    def rota(doctor: Doctor, dept: Dept, text: str) -> str:
        return db.read()

    for db.value in ("doctor:7", "dept:cardio", "{text}:" + "x\n" * 500):
        memory.cache.invalidate_tag(db.value)
        assert rota(Doctor(7), Dept.CARDIO, "x\n" * 500) == db.value


def test_a_value_without_one_of_the_functions_tags_is_not_served(memory, db):
    doctors = db.cached(memory, key="doctors:{dept}", tags=["all"])
    memory.cache.set("doctors:cardio", "untagged", ttl=60)
    assert memory.cache.get("doctors:cardio") == "untagged"
    assert doctors() == "old"


def test_methods_and_sessions(memory, db):
    class Repository:
        def __init__(self, tenant):
            self.tenant = tenant

        @memory.cached(60, key="doctor:{self.tenant}:{id}", ignore=["self", "session"])
        def doctor(self, id: int, session=None) -> str:
            return f"{self.tenant} {db.read()}"

        @classmethod
        @memory.cached(60, ignore="cls")
        async def count(cls, dept: str) -> str:
            return db.read()

    north, south = Repository("north"), Repository("south")
    for _ in range(3):
        assert (north.doctor(7, object()), south.doctor(7)) == ("north old", "south old")
    assert asyncio.run(Repository.count("a")) == "old"
    db.value = "new"
    north.doctor.invalidate(7)
    Repository.count.invalidate("a")
    assert (north.doctor(7), south.doctor(7)) == ("north new", "south old")
    assert asyncio.run(north.count("a")) == "new"
    assert south.doctor.refresh(7) == memory.cache.get("doctor:south:7") == "south new"
    assert inspect.iscoroutinefunction(north.count)


def test_invalidate_takes_the_arguments_with_or_without_the_ignored_ones(memory, db):
    @memory.cached(60, ignore=["session"])
    def doctor(session, id: int) -> str:
        return db.read()

    for args, kwargs in [((7,), {}), ((object(), 7), {}), ((), {"id": 7})]:
        doctor(None, 7)
        db.value += "!"
        doctor.invalidate(*args, **kwargs)
        assert doctor(None, 7) == db.value
    for args, problem in [((), "'id' is missing"), (("7",), "'id' must be an int")]:
        with pytest.raises(tarry.InvalidArgument, match=problem):
            doctor.invalidate(*args)


def test_dependencies_are_supplied_to_each_load_and_refresh(memory, clock):
    sessions = iter(range(10))

    @memory.cached(60, stale=60)
    def doctors(dept: str, session: int = tarry.Depends(lambda: next(sessions))) -> int:
        return session

    assert [doctors("a"), doctors("a"), doctors("b", 99)] == [0, 0, 99]
    clock.advance(61)
    assert doctors("a") == 0
    wait_for_loads(memory)
    assert doctors("a") == 1


def test_a_cached_function_looks_like_the_original(memory):
    async def doctors(dept: str, limit: int = 10) -> list[str]:
        """The doctors."""

    cached = memory.cached(60)(doctors)
    assert inspect.signature(cached) == inspect.signature(doctors)
    assert (cached.__name__, cached.__doc__) == ("doctors", "The doctors.")
    assert inspect.iscoroutinefunction(cached)
    with pytest.raises(TypeError, match=r"doctors\(\) missing .* 'dept'"):
        cached()


@pytest.mark.parametrize(
    ("annotation", "value", "copy", "shares"),
    [
        (tuple[Doctor, ...], (Doctor(1),), True, True),
        (list[Doctor], [Doctor(1)], True, False),
        (tuple[Ward, ...], (Ward([1]),), True, False),
        (list[Doctor], [Doctor(1)], False, True),
    ],
)
def test_only_immutable_values_are_shared(memory, annotation, value, copy, shares):
    @memory.cached(60, copy=copy)
    def load() -> annotation:
        return value

    answers = [load() for _ in range(4)]
    assert answers == [value] * 4
    assert len({id(answer) for answer in answers}) == (1 if shares else 4)


def test_an_entry_that_no_longer_decodes_is_a_miss(memory):
    cache, store = memory.cache, memory._core.store
    cache.set("key", "text", ttl=60)
    assert cache.get("key") == "text"
    assert cache.get("key", type=Doctor) is None
    assert cache.get_or_load("key", lambda: Doctor(1), ttl=60, type=Doctor) == Doctor(1)
    for record in list(records(store, "cache/")):
        store.transact(lambda tx: tx.put(record.key, b"\xff{"))  # noqa: B023
    assert cache.get_or_load("key", lambda: 2, ttl=60, strict=True) == 2
    assert cache.get("key", strict=True) == 2


def test_values_are_encrypted_and_keys_can_be_rotated(make_app, tmp_path, db):
    url, old, new = f"sqlite:///{tmp_path}/cache.db", "o" * 32, "n" * 32
    first, rotated, last = (make_app(url, encryption_keys=it) for it in ([old], [new, old], [new]))
    db.value = "secret"
    assert db.cached(first)("hidden") == "secret"
    stored = b"".join(it.key.encode() + it.value for it in records(first._core.store, ""))
    assert b"secret" not in stored
    assert b"hidden" not in stored
    db.value = "reloaded"
    assert db.cached(rotated)("hidden") == "secret"
    assert db.cached(last)("hidden") == "reloaded"


def test_carried_values_split_entries_and_invalidation_drops_them_all(memory, db):
    @memory.cached(60, key="mine")
    def mine() -> str:
        return f"{user.get(None)} {db.read()}"

    @memory.cached(60, shared=True)
    def everyones() -> str:
        return f"{user.get(None)} {trace.get(None)} {other.get()}"

    @memory.cached(60, shared=True)
    async def awaited() -> str:
        return f"{user.get(None)} {other.get()}"

    user, trace, other = (contextvars.ContextVar(name) for name in ("user", "trace", "other"))
    assert [mine(), mine(), mine()] == ["None old"] * 3  # before anything is carried
    memory.carry(user, int)
    memory.carry(trace, int, key=False)

    def as_user(id, call):
        def run():
            user.set(id)
            trace.set(len(db.reads))
            other.set("other")
            return call()

        return contextvars.Context().run(run)

    assert [as_user(id, mine) for id in (1, 2) * 3] == ["1 old", "2 old"] * 3
    assert (mine(), len(db.reads)) == ("None old", 3)
    assert as_user(1, lambda: memory.cache.get("mine")) == "1 old"
    db.value = "new"
    as_user(3, mine.invalidate)
    assert [as_user(1, mine), as_user(2, mine), mine()] == ["1 new", "2 new", "None new"]
    assert as_user(1, everyones) == as_user(2, everyones) == "None None other"
    assert as_user(1, lambda: asyncio.run(awaited())) == "None other"


def test_a_local_hit_asks_the_store_nothing(memory, db, monkeypatch):
    monkeypatch.setattr("tarry._cache.runtime._TRUSTED_FOR", 100)
    monkeypatch.setattr("tarry._cache.runtime._POLL_EVERY", 100)
    monkeypatch.setattr("tarry._cache.runtime._MAINTAIN_EVERY", 100)
    doctors = db.cached(memory, tags=["all"])
    doctors()
    memory.cache.get_or_load("key", list, ttl=60)
    with monkeypatch.context() as patch:
        patch.setattr(memory._core.store, "_database", None)
        for _ in range(100):
            assert (doctors(), memory.cache.get_or_load("key", dict, ttl=60)) == ("old", [])
    assert stats(memory).hits == 100


@pytest.mark.slow
def test_the_local_tier_keeps_to_its_bound_and_to_what_is_in_use(make_app, monkeypatch):
    app = make_app(max_local_cache_size=200_000)

    @app.cached(3600, tags=["row:{id}"])
    def row(id: int) -> str:
        return "x" * 500

    monkeypatch.setattr("tarry._cache.function._ADDRESSES", 1)
    monkeypatch.setattr("tarry._cache.runtime._TRUSTED_FOR", 100)
    first = row(0)
    for id in range(1, 150):
        assert row(0) is first
        row(id)
    tracemalloc.start()
    try:
        for id in range(150, 400):
            assert row(id) is row(id)
        gc.collect()
        assert 100_000 < tracemalloc.get_traced_memory()[0] < 220_000
    finally:
        tracemalloc.stop()


def test_a_value_over_8_mib_is_returned_with_one_warning(memory, caplog):
    @memory.cached(60, name="huge")
    def huge(key: int) -> str:
        return "x" * (8 << 20)

    assert len(huge(1)) == len(huge(2)) == 8 << 20
    assert caplog.text.count("over the limit of 8 MiB") == 1
    assert (stats(memory, "huge").entries, stats(memory, "huge").unstored) == (0, 2)


@pytest.mark.parametrize("cache_url", [None, "memory://"])
def test_each_isolated_test_starts_with_an_empty_cache(make_app, db, cache_url):
    app = make_app(cache_url=cache_url)
    doctors = db.cached(app, tags=["all"])
    assert [doctors(), doctors(), doctors()] == ["old"] * 3
    for db.value in ("first", "second"):
        with isolated(app):
            assert [doctors(), doctors(), doctors()] == [db.value] * 3
            assert stats(app).hits == 2
            app.cache.invalidate_tag("all", connection=object())
            doctors()
            assert stats(app).loads == 2
    assert doctors() == "old"


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        *[({"ttl": ttl}, "ttl must be") for ttl in (-1, math.nan, math.inf, "60", None, True)],
        ({"stale": -1}, "stale must be"),
        ({"stale_if_error": math.nan}, "stale_if_error must be"),
        ({"early": math.nan}, "early must be"),
        ({"jitter": 10}, "jitter must be a number from 0 to 1"),
        ({"wait": -1}, "wait must be"),
        ({"stail": 1}, "no option 'stail'; did you mean 'stale'"),
        ({"strict": True, "stale": 1}, "never serves a stale value"),
        ({"tags": ["dept:{dep}"]}, "names no parameter with {dep}; did you mean 'dept'"),
        ({"tags": ["dept:{}"]}, "names no parameter"),
        ({"tags": ["dept:{dept"]}, "not a valid template"),
        ({"tags": [7]}, "a tag must be non-empty text"),
        ({"tags": 7}, "tags must be a list"),
        ({"key": "doctors"}, "calls that differ in 'dept' would share the key"),
        ({"ignore": ["db"]}, "no parameter 'db' to ignore"),
    ],
)
def test_bad_options_are_refused_at_once(memory, db, options, problem):
    with pytest.raises(tarry.InvalidArgument, match=problem.replace("{", r"\{")):
        db.cached(memory, **options)


def test_what_cannot_be_cached_is_refused_with_the_reason(memory, db):
    def method(self) -> int: ...

    def generator():
        yield

    @memory.cached(60, tags=["{filters}"])
    def search(session=None, filters: list[int] | None = None):
        return object()

    db.cached(memory)
    for attempt, problem in [
        (lambda: memory.cached(method), r"@app.cached\(ttl=60\)"),
        (lambda: memory.cached(60)(method), r'ignore=\["self"\]'),
        (lambda: memory.cached(60)(generator), "is a generator"),
        (lambda: memory.cached(60)(property(method)), "takes a function"),
        (
            lambda: memory.cached(60, name="doctors")(lambda: 1),
            "two cached functions are named 'doctors'",
        ),
        (lambda: search(object()), r"search\(\): 'session' "),
        (lambda: search(filters=[1]), "cannot be filled in.*got list"),
        (lambda: memory.cache.get(""), "key must be non-empty text"),
        (lambda: memory.cache.get("k" * 256), "over 255 bytes"),
        (lambda: memory.cache.invalidate_tag(["a"]), "tag must be non-empty text"),
        (lambda: memory.cache.get_or_load("key", [1], ttl=1), "without calling it"),
        (lambda: tarry.App(cache_url="localhost:6379"), "not a store URL"),
        (lambda: tarry.App(max_cache_size=-1), "max_cache_size must be"),
    ]:
        with pytest.raises(tarry.TarryError, match=problem):
            attempt()

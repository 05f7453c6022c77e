"""A loader has succeeded, and its value cannot be stored."""

import asyncio
import threading

import pytest

import tarry
from tests.cache.helpers import stats, waiting
from tests.support.waiting import until

pytestmark = pytest.mark.logic


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr("tarry._cache.warn_once._warned", set())


@pytest.mark.parametrize("annotation", [object, int, threading.Event, "NotImported"])
def test_the_value_is_returned_with_one_warning(memory, db, caplog, annotation):
    db.value = threading.Event()

    @memory.cached(60, name="doctors")
    def doctors() -> annotation:
        return db.read()

    assert doctors() is doctors() is doctors.refresh() is db.value
    assert caplog.text.count("A value of doctors is not cached") == 1
    assert "Event" in caplog.text
    row = stats(memory)
    assert (row.loads, row.unstored, row.errors, row.entries) == (3, 3, 0, 0)


def test_an_annotation_that_cannot_be_resolved_counts_as_absent(memory, db):
    @memory.cached(60)
    def doctors(depts: "NotImported") -> "NotImported[int]":  # noqa: F821
        return [db.read()]

    assert doctors(["a"]) == doctors(["a"]) == db.reads == ["old"]


def test_waiting_callers_get_it_too(memory, db, threads):
    db.value, doctors = object(), db.cached(memory)
    db.hold()
    calls = [threads.submit(doctors) for _ in range(5)]
    until(lambda: waiting(memory) == 4)
    db.release()
    assert [call.result(30) for call in calls] == [db.value] * 5
    assert len(db.reads) == 1


def test_each_waiting_caller_gets_an_iterator_of_its_own(memory):
    @memory.cached(60)
    async def numbers():
        await asyncio.sleep(0)
        return iter([1, 2])

    async def main():
        return [list(it) for it in await asyncio.gather(*(numbers() for _ in range(3)))]

    assert asyncio.run(main()) == [[1, 2]] * 3


def test_it_replaces_the_older_value(memory, db):
    doctors = db.cached(memory)
    assert doctors() == doctors() == "old"
    db.value = object()
    assert doctors.refresh() is doctors() is db.value


def test_a_value_that_encodes_but_does_not_decode_is_returned(memory):
    class Handle: ...

    memory.reference(Handle, dump=lambda handle: 1, load=lambda id: 1 / 0)
    handle = Handle()
    assert memory.cache.get_or_load("key", lambda: handle, ttl=60, type=Handle) is handle
    assert memory.cache.get("key", "absent", type=Handle) == "absent"


def test_set_still_refuses_it(memory):
    with pytest.raises(tarry.InvalidArgument, match="object"):
        memory.cache.set("key", object(), ttl=60)

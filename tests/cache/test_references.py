"""Cached values whose class was given to `app.reference`."""

import dataclasses
import threading

import msgspec
import pydantic
import pytest

pytestmark = pytest.mark.logic


@dataclasses.dataclass
class Record:
    id: int
    data: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    id: int
    data: object


class Struct(msgspec.Struct, frozen=True):
    id: int
    data: object


class Model(pydantic.BaseModel):
    id: int
    data: object


class Plain:
    def __init__(self, id, data):
        self.id, self.data = id, data

    def __eq__(self, other):
        return vars(self) == vars(other)


class Client:
    def __init__(self, id, data):
        self.id = id


def declare(app, cls, annotation, data):
    rows, loaded = {1: cls(id=1, data=data)}, []
    app.reference(cls, dump=lambda row: row.id, load=lambda id: loaded.append(id) or rows.get(id))

    @app.cached(60, name=f"{cls.__name__} {annotation}")
    def first() -> annotation:
        return [rows[min(rows)]]

    return first, rows, loaded


@pytest.mark.parametrize("annotated", [True, False])
@pytest.mark.parametrize("cls", [Record, Frozen, Struct, Model, Plain])
def test_an_object_that_can_come_back_equal_is_copied(memory, cls, annotated):
    first, rows, loaded = declare(memory, cls, list[cls] if annotated else object, [(1, 2)])
    first()[0].data.clear()
    assert first() == first() == [cls(id=1, data=[(1, 2)])] == [rows[1]]
    assert loaded == []


@pytest.mark.parametrize("cls", [Client, Record])
def test_any_other_is_loaded_on_each_hit_and_is_a_miss_once_gone(memory, caplog, monkeypatch, cls):
    monkeypatch.setattr("tarry._cache.warn_once._warned", set())
    first, rows, loaded = declare(memory, cls, list[cls], threading.Lock())
    assert first()[0] is first()[0] is rows[1]
    assert loaded == [1, 1]
    rows[2] = cls(2, threading.Lock())
    del rows[1]
    assert first()[0] is rows[2]
    assert caplog.text.count("each hit loads it by its id") == 1

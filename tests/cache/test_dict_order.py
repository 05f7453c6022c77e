"""Dict arguments that differ only in their order."""

import contextvars
import dataclasses
from typing import TypedDict

import pytest

from tests.cache.helpers import wait_for_loads

pytestmark = pytest.mark.logic


class Sort(TypedDict):
    a: int
    b: int


@dataclasses.dataclass
class Search:
    sort: dict[str, int]


AB, BA = {"a": 1, "b": 2}, {"b": 2, "a": 1}


@pytest.mark.parametrize(
    ("annotation", "one", "other"),
    [
        (object, AB, BA),
        (object, [{"x": [AB]}], [{"x": [BA]}]),
        (object, [AB, BA], [BA, AB]),
        (dict[int, int], {1: 0, 2: 0}, {2: 0, 1: 0}),
        (dict[tuple[int], int], {(1,): 0, (2,): 0}, {(2,): 0, (1,): 0}),
        (Sort, AB, BA),
        (Search, Search(AB), Search(BA)),
    ],
)
def test_each_order_has_an_entry_and_either_invalidates_both(
    memory, clock, db, annotation, one, other
):
    @memory.cached(60, stale=60)
    def show(value: annotation) -> str:
        return f"{value} {db.read()}"

    def answers_are(word):
        return [show(one), show(other)] == [f"{one} {word}", f"{other} {word}"]

    assert answers_are("old")
    assert answers_are("old")
    assert len(db.reads) == 2
    for db.value, given in [("new", one), ("newer", other)]:
        show.invalidate(given)
        assert answers_are(db.value)
    db.value = "refreshed"
    clock.advance(61)
    assert answers_are("newer")
    wait_for_loads(memory)
    assert answers_are("refreshed")


def test_keywords_and_carried_values(memory, db):
    user = contextvars.ContextVar("user")
    memory.carry(user, int)

    @memory.cached(60)
    def show(*rest, **named) -> str:
        return f"{rest} {named} {db.read()}"

    def run():
        for db.value in ("old", "new"):
            for id in (1, 2):
                user.set(id)
                for named in (AB, BA):
                    assert show(**named) == f"() {named} {db.value}"
                    assert show(named) == f"({named},) {{}} {db.value}"
            show.invalidate(**BA)
            show.invalidate(BA)

    contextvars.Context().run(run)


def test_a_key_template_never_gives_the_value_of_another_order(memory, db):
    @memory.cached(60, key="sort:{sort[a]}")
    def show(sort: dict[str, int]) -> str:
        return f"{sort} {db.read()}"

    assert [show(AB), show(BA), show(BA)] == [f"{AB} old", f"{BA} old", f"{BA} old"]
    db.value = "new"
    memory.cache.invalidate("sort:1")
    assert show(BA) == f"{BA} new"

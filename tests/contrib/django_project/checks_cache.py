"""Model instances and querysets as cached values."""

import asyncio
import contextlib
import dataclasses
import itertools
from datetime import date

import pytest
from clinic.models import Bed, Doctor, Skill, Ward
from django.db import OperationalError, connection, models
from django.db.models import Count, Prefetch, QuerySet
from django.test.utils import CaptureQueriesContext

import tarry

NAMES = (f"function{number}" for number in itertools.count())


@pytest.fixture(scope="module", autouse=True)
def rows(tables):
    ward = Ward.objects.create(name="north", plan="plans/north.pdf", opened=date(2030, 1, 31))
    skill = Skill.objects.create(name="ecg")
    for name in "abc":
        Doctor.objects.create(name=name, ward=ward).skills.add(skill)


@contextlib.contextmanager
def queries(count):
    with CaptureQueriesContext(connection) as seen:
        yield
    assert len(seen) == count, seen.captured_queries


@pytest.fixture
def cached(app):
    def cached(loader, annotation=object):
        @app.cached(60, name=next(NAMES))
        def function() -> annotation:
            return loader()

        return function

    return cached


@dataclasses.dataclass
class Page:
    doctors: list[Doctor]

    def __post_init__(self):
        assert self.doctors[0].name


@pytest.mark.parametrize(
    ("annotation", "pack", "unpack"),
    [
        (list[Doctor], list, list),
        (object, list, list),
        (object, lambda rows: rows, list),
        (QuerySet[Doctor], lambda rows: rows, list),
        (list[Doctor], lambda rows: rows, list),
        (dict, lambda rows: {"page": (1, rows)}, lambda value: list(value["page"][1])),
        (dict[Doctor, int], lambda rows: dict.fromkeys(rows, 1), list),
        (Page, lambda rows: Page(list(rows)), lambda page: page.doctors),
        (Doctor | int, lambda rows: rows[0], lambda row: [row]),
    ],
)
def test_one_query_on_a_miss_and_none_on_a_hit(cached, annotation, pack, unpack):
    query = Doctor.objects.select_related("ward").annotate(known=Count("skills")).order_by("name")
    doctors = cached(lambda: pack(query.all()), annotation)
    expected = query[0]
    for count in (1, 0, 0):
        with queries(count):
            first = unpack(doctors())[0]
            assert first == expected
            assert (first.name, first.known, first.ward.opened) == ("a", 1, date(2030, 1, 31))
            assert not first._state.adding
            first.name = "changed by one caller"


def test_prefetched_relations_and_their_cycles(cached):
    ward = cached(lambda: Ward.objects.prefetch_related("doctors__skills__doctor_set").get())
    ward()
    with queries(0):
        copy = ward()
        first = copy.doctors.all()[0]
        assert first.ward is copy
        assert first.skills.all()[0].doctor_set.count() == 3
    late = Doctor.objects.create(name="late", ward=copy)
    late.skills.add(skill := first.skills.all()[0])
    assert ward().doctors.get(name="late") == skill.doctor_set.get(name="late") == late
    late.delete()


def test_a_filtered_prefetch_stays_filtered(cached):
    some = Doctor.objects.exclude(name="a").order_by("-name")
    lookups = Prefetch("doctors", some), Prefetch("doctors", some, to_attr="some")
    ward = cached(lambda: Ward.objects.prefetch_related(*lookups).get())
    ward()
    with queries(0):
        assert [it.name for it in ward().doctors.all()] == ["c", "b"]
        assert [it.name for it in ward().some] == ["c", "b"]
    assert [it.name for it in ward().doctors.filter(name__lt="z")] == ["c", "b"]


def test_deferred_fields_files_and_saving(cached):
    def load():
        ward = Ward.objects.defer("opened").get()
        assert ward.plan.name
        return ward

    ward = cached(load)
    ward()
    with queries(0):
        copy = ward()
        assert (copy.get_deferred_fields(), copy.plan.name) == ({"opened"}, "plans/north.pdf")
    copy.save()
    assert (Ward.objects.count(), copy.opened) == (1, date(2030, 1, 31))


def test_a_composite_key_and_another_database(cached):
    bed = cached(lambda: {Bed.objects.using("archive").create(ward="cached", number=1)})
    [made], [copy] = bed(), bed()
    assert (made, copy.pk, copy._state.db) == (copy, ("cached", 1), "archive")
    copy.delete()


def test_a_query_on_a_cached_queryset_selects_among_its_rows(cached):
    doctors = cached(lambda: Doctor.objects.order_by("-name")[:2])
    doctors()
    with queries(0):
        assert (doctors().count(), doctors().first().name) == (2, "c")
    assert [it.name for it in doctors().all()] == ["c", "b"]
    assert doctors().last().name == "b"
    assert not doctors().filter(name="a")


def test_values_querysets(cached):
    query = Doctor.objects.filter(name="a")
    for shape in (query.values("name"), query.values_list("name", "pk", named=True)):
        values, expected = cached(shape.all), list(shape.all())
        values()
        with queries(0):
            assert list(values()) == expected
        with pytest.raises(tarry.ConfigError, match="cannot run another query"):
            list(values().filter(name="b"))
    assert values()[0].name == "a"


def test_an_async_function_may_return_a_lazy_queryset(app):
    @app.cached(60)
    async def doctors():
        return Doctor.objects.order_by("name")

    async def names():
        return [[it.name for it in await doctors()] for _ in range(2)]

    assert asyncio.run(names()) == [["a", "b", "c"]] * 2


def test_an_error_in_a_lazy_query_is_the_loaders_error(cached):
    with pytest.raises(OperationalError):
        cached(lambda: Doctor.objects.extra(where=["no_such_column"]))()


@pytest.mark.parametrize("load", [Skill.objects.get, Skill.objects.values])
def test_an_entry_from_before_a_migration_is_a_miss(app, monkeypatch, load):
    app.cache.set("skill", load(), ttl=60)
    assert app.cache.get("skill")
    added = models.IntegerField()
    added.set_attributes_from_name("level")
    monkeypatch.setattr(Skill._meta, "concrete_fields", (*Skill._meta.concrete_fields, added))
    assert app.cache.get("skill") is None


def test_a_row_with_an_attribute_that_cannot_be_stored_is_returned_as_it_is(cached, caplog):
    ward = Ward.objects.get()
    ward.client = object()
    assert cached(lambda: ward, Ward)() is ward
    assert "client" in caplog.text


def test_a_row_as_an_argument_is_keyed_by_its_id(app):
    @app.cached(60)
    def name(doctor: Doctor) -> str:
        return doctor.name

    assert name(Doctor.objects.get(name="a")) == "a"
    changed = Doctor.objects.get(name="a")
    changed.name = "other"
    assert (name(changed), name(Doctor.objects.get(name="b"))) == ("a", "b")


def test_a_reader_that_has_not_seen_the_classes_finds_them_by_name(app):
    app.cache.set("wards", Ward.objects.prefetch_related("doctors"), ttl=60, type=object)
    with queries(0):
        assert app.cache.get("wards")[0].doctors.count() == 3

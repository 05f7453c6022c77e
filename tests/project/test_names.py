"""The source has one name for one thing, and every public name explains itself."""

import re
from collections import defaultdict

import griffe
import pytest

from tests.project import reference

pytestmark = pytest.mark.logic

SOURCE = reference.ROOT / "src"
FEWEST_WORDS = 5


def test_no_two_classes_have_one_name():
    files = defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for name in re.findall(r"^ *class (\w+)[(:\[]", path.read_text(), re.MULTILINE):
            files[name.lstrip("_")].append(str(path.relative_to(SOURCE)))

    assert "App" in files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def public_classes_and_functions():
    """All that the API reference shows, including the methods and properties of each class."""
    package = griffe.load("tarry", search_paths=[SOURCE], resolve_aliases=True)
    modules = reference.public_modules(package)
    exported = [member for module in modules for member in reference.exports(module).values()]
    for member in exported + reference.met_in_signatures(package, exported):
        if member.is_class or member.is_function:
            yield member
        for name, inner in reference.public_members(member).items() if member.is_class else ():
            if not name.startswith("_") and (inner.is_function or "property" in inner.labels):
                yield inner


@pytest.mark.slow
def test_every_public_class_and_method_has_a_docstring():
    words = {it.path: len(reference.summary(it).split()) for it in public_classes_and_functions()}

    assert any(path.endswith(".aenqueue") for path in words)
    assert [path for path, count in words.items() if count < FEWEST_WORDS] == []

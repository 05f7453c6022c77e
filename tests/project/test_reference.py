import pytest

from tests.project.reference import PAGES, ROOT


@pytest.mark.parametrize("path", PAGES)
def test_the_public_surface_is_as_the_reference_says(path):
    written = (ROOT / path).read_text()
    assert PAGES[path]() == written, "if this only adds to the surface, run `make reference`"

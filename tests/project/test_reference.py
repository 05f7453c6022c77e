"""The reference pages match the code, and the public surface only grows."""

import json
import subprocess
import sys

import pytest

from tests.project import surface

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("reference")]

RENDER = (
    "import json; from tests.project.reference import PAGES;"
    "print(json.dumps({path: render() for path, render in PAGES.items()}))"
)


@pytest.fixture(scope="module")
def pages():
    """Made in a new process, because click keeps a command's help option from its first use.

    A test that calls a subcommand without its group leaves it with `--help` and no `-h`.
    """
    return json.loads(subprocess.check_output([sys.executable, "-c", RENDER], cwd=surface.ROOT))


@pytest.mark.parametrize("path", ["docs/api.md", "docs/cli.md", "docs/routes.md"])
def test_the_public_surface_is_as_the_reference_says(pages, path):
    written = (surface.ROOT / path).read_text()
    assert pages[path] == written, "if this only adds to the surface, run `make reference`"


def test_everything_that_was_released_is_still_there(pages):
    assert sorted(surface.lost(surface.released(), surface.facts(pages))) == []


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("\n.lock(", "\n.mutex(", "tarry.App.lock"),
        ("\n.lock(name: str,", "\n.lock(name: str, owner,", "tarry.App.lock requires (name)"),
        ("\n.lock(name: str,", "\n.lock(name: str, /,", "tarry.App.lock takes name="),
        ("failures: int = 5", "failures: int = 6", "tarry.App.breaker defaults to failures=5"),
        ("  --burst", "  --once", "tarry worker --burst"),
        ("`GET /api/cache`", "`GET /api/caches`", "GET /api/cache"),
    ],
    ids=["renamed", "new argument", "positional only", "default", "flag", "route"],
)
def test_a_breaking_change_is_noticed(pages, old, new, lost):
    changed = {path: text.replace(old, new) for path, text in pages.items()}
    assert lost in surface.lost(surface.released(), surface.facts(changed))

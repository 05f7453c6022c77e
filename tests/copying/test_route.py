"""A store in the middle of every feature moves, and finishes its work where it arrives."""

import contextlib
import itertools

import pytest

from tarry._copying import moves
from tests.copying.clinic import Clinic
from tests.copying.helpers import copy, everything, quiet, store_of
from tests.support import backends, shared_servers

# Any names from tests/support/backends.
ROUTE = ["sqlite", "postgres", "redis", "partitions", "mysql"]


@pytest.fixture
def clinic_on(namespace):
    ran, numbers = [], itertools.count()
    with contextlib.ExitStack() as stack:

        def open_on(kind):
            embedded = kind in backends.EMBEDDED
            server = stack.enter_context(backends.backend(kind)) if embedded else None
            url = (server or shared_servers.get(kind)).url
            clinic = Clinic(url, f"{namespace}{next(numbers)}", ran)
            stack.callback(clinic.app.close)
            return clinic

        yield open_on


@pytest.mark.slow
def test_waiting_workflows_go_through_every_store_and_finish_in_the_last(clinic_on, open_app):
    first, *later = stops = [clinic_on(kind) for kind in ROUTE]
    ids = first.begin()
    before = everything(first.app)
    # Like the command, these apps have neither the tasks nor the key.
    bare = [open_app(it.app._core.url, namespace=it.app._core.namespace) for it in stops]

    for source, target in itertools.pairwise(bare):
        result, conflicts = copy(source, target)
        assert (result.is_open, conflicts) == (True, [])
        assert result.source == result.target
        assert everything(target) == before

    later[-1].finish(ids)


@pytest.mark.stores("memory", "redis", soak="all")
def test_an_export_of_any_store_is_imported_whole(clinic_on, kind, tmp_path):
    source, target = clinic_on(kind), clinic_on("sqlite")
    ids = source.begin()

    moves.export(store_of(source.app), tmp_path / "backup", quiet, move=False)
    moves.import_(tmp_path / "backup", store_of(target.app), quiet, pytest.fail)

    assert everything(target.app) == everything(source.app)
    target.finish(ids)

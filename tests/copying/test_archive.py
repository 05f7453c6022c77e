"""Exports: damaged ones, and what an import or an export must not overwrite."""

import gzip
import hashlib
import json
import os
from pathlib import Path

import pytest

import tarry
from tarry._copying import moves
from tarry._core.paging import records
from tarry.testing import Clock, drain
from tests.copying.helpers import everything, quiet, store_of, whenever

pytestmark = pytest.mark.logic


@pytest.fixture
def file(tmp_path):
    return tmp_path / "backup.tarry"


def export(app, file, progress=quiet, move=False):
    return moves.export(store_of(app), file, progress, move=move)[1]


def load(file, app, progress=quiet, **options):
    return moves.import_(file, store_of(app), progress, pytest.fail, **options)


def is_untouched(app):
    return not (app.counts() or list(records(store_of(app), "")))


def test_a_file_that_is_cut_or_changed_at_any_byte_writes_nothing(app, other, file):
    app.send("task", key="key")
    export(app, file)
    good = file.read_bytes()
    cut = [good[:end] for end in range(len(good))]
    changed = [good[:n] + bytes([good[n] ^ 0x55]) + good[n + 1 :] for n in range(len(good))]
    # Those that still hold the same lines differ only in what gzip ignores, such as its date.
    for bad in [*cut, *changed, good + b"more", good + good]:
        file.write_bytes(bad)
        if not _is_same(bad, good):
            with pytest.raises(tarry.InvalidArgument, match=r"truncated|damaged"):
                load(file, other)
    assert is_untouched(other)


def _is_same(one, another):
    try:
        return gzip.decompress(one) == gzip.decompress(another)
    except Exception:
        return False


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda lines: lines[:-1], "is truncated"),
        (lambda lines: [lines[0], *lines[2:]], "checksum is wrong"),
        (lambda lines: [lines[0], lines[2], lines[1], *lines[3:]], "out of order"),
        (lambda lines: [lines[0], b'{"job":{"id":1}}\n'], "is damaged"),
        (lambda lines: [lines[0], b"[" * 100_000], "is damaged"),
        (lambda lines: [b'{"format":"tarry export","version":2}\n'], "later release"),
        (lambda lines: [b"ward,beds\n"], "not a file from `tarry export`"),
    ],
)
def test_a_file_that_was_edited_and_compressed_again_writes_nothing(app, other, file, edit, words):
    app.send("task"), app.send("task")
    export(app, file)
    lines = gzip.decompress(file.read_bytes()).splitlines(keepends=True)
    file.write_bytes(gzip.compress(b"".join(edit(lines))))
    with pytest.raises(tarry.InvalidArgument, match=words):
        load(file, other)
    assert is_untouched(other)


def test_an_export_of_the_first_version_still_opens(other, file):
    lines = (Path(__file__).parent / "export_v1.jsonl").read_bytes().splitlines()
    assert (
        json.loads(lines[-1])["end"]["sha256"]
        == hashlib.sha256(b"".join(line + b"\n" for line in lines[:-1])).hexdigest()
    )
    file.write_bytes(gzip.compress(b"\n".join(lines) + b"\n"))
    load(file, other, check_clocks=False)

    other.task(lambda ward: ward.upper(), name="export")
    drain(other)
    status = other.job(key="north").status()
    assert (status.result, status.owner, status.priority) == ("NORTH", "user-7", 3)


def test_a_backup_leaves_its_store_in_use_and_can_be_restored_twice(app, other, file, open_app):
    app.send("task")
    before = list(records(store_of(app), ""))
    assert export(app, file)
    assert list(records(store_of(app), "")) == before
    assert os.name == "nt" or file.stat().st_mode & 0o077 == 0

    for target in (other, open_app("memory://")):
        assert load(file, target).is_open
        assert everything(target) == everything(app)
    other.job(next(iter(other.jobs())).id).cancel()
    assert load(file, other).written == 0
    export(app, file)
    with pytest.raises(tarry.InvalidState, match="other data"):
        load(file, other)


def test_an_interrupted_export_keeps_the_older_file_and_an_import_resumes(app, other, file):
    def interrupt(activity, done, total):
        if activity in ("Exporting jobs", "Importing") and done > 2200:
            raise KeyboardInterrupt

    app.enqueue_many([app.task(print).prepare()] * 2500)
    export(app, file)
    older = file.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        export(app, file, interrupt)
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], older)

    with pytest.raises(KeyboardInterrupt):
        load(file, other, interrupt)
    assert load(file, other).written == 500
    assert everything(other) == everything(app)


def test_an_export_replaces_no_other_file(app, file):
    file.write_bytes(b"SQLite format 3")
    with pytest.raises(tarry.InvalidArgument, match="is not an export"):
        export(app, file)
    assert file.read_bytes() == b"SQLite format 3"


def test_an_export_refuses_live_workers(app, file):
    with app.worker(), pytest.raises(tarry.InvalidState, match="live workers"):
        export(app, file)
    assert list(file.parent.iterdir()) == []


def test_a_move_through_files_brings_what_producers_stored_meanwhile(app, other, file):
    app.send("task")
    assert not export(app, file, whenever("Listing jobs", lambda: app.send("task")), move=True)
    with pytest.raises(tarry.ConfigError, match="have moved to the file"), app.worker():
        pass
    assert not load(file, other).is_open
    own = other.send("task")

    assert export(app, later := file.with_name("later"), move=True)
    assert load(later, other).is_open
    assert {job.id for job in other.jobs()} == {own.id, *(job.id for job in app.jobs())}
    with pytest.raises(tarry.InvalidState, match="holds a later copy"):
        load(file, other)


@pytest.mark.stores("memory")
def test_an_import_notices_a_clock_that_is_behind_the_file(app, other, file):
    Clock(app).advance(600)
    app.send("task")
    export(app, file)
    with pytest.raises(tarry.InvalidState, match="600 s behind"):
        load(file, other)
    assert is_untouched(other)

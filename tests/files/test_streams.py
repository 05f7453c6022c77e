"""Saving files and reading them back."""

import asyncio
import copy
import csv
import gzip
import io
import os
import random
import sys
import zipfile
from dataclasses import dataclass

import pytest

import tarry
from tarry._files.file import CHUNK
from tarry.testing import drain, isolated

pytestmark = pytest.mark.logic

DATA = random.Random(1).randbytes(2 * CHUNK + 5)
SIZES = pytest.mark.parametrize("mebibytes", [64, pytest.param(500, marks=pytest.mark.soak)])


@pytest.fixture(params=["store", "folder", "encrypted store", "encrypted folder"])
def shelved(request, tmp_path):
    return tarry.App(
        "memory://",
        files=str(tmp_path) if "folder" in request.param else None,
        encryption_keys=[os.urandom(32)] if "encrypted" in request.param else [],
    )


@pytest.fixture
def files():
    return tarry.App("memory://").files


class Trickle:
    """Like a socket: it gives less than is asked for, and cannot seek."""

    def __init__(self, data):
        self._stream = io.BytesIO(data)

    def read(self, size):
        return self._stream.read(min(size, 70_001))


@dataclass
class Report:
    attachments: list[tarry.File]


@pytest.mark.integration
def test_an_upload_reaches_its_job_and_a_job_returns_files(app):
    @app.task
    def reverse(upload: tarry.File) -> Report:
        return Report([app.files.save(upload.open().read()[::-1], f"reversed {upload.name}")])

    job = reverse.enqueue(app.files.save(io.BytesIO(DATA), name="scan.bin"))
    assert len(job._row().payload) < 200
    drain(app)
    [file] = job.result().attachments
    assert (file.name, file.size) == ("reversed scan.bin", len(DATA))
    assert file.open().read() == DATA[::-1]


def test_a_file_can_be_a_field_of_a_pydantic_model():
    import pydantic

    class Import(pydantic.BaseModel):
        rows: tarry.File

    app = tarry.App("memory://")

    @app.handler
    def load(command: Import) -> bytes:
        return command.rows.open().read()

    job = app.dispatch(Import(rows=app.files.save(b"abc")))
    drain(app)
    assert job.result() == b"abc"


def test_a_file_can_be_sent_by_name():
    app = tarry.App("memory://")
    job = app.send("measure", {"upload": app.files.save(b"abc")})

    @app.task(name="measure")
    def measure(upload: tarry.File) -> bytes:
        return upload.open().read()

    drain(app)
    assert job.result() == b"abc"


@pytest.mark.parametrize("size", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK])
def test_any_size_comes_back_whole(shelved, size):
    async def gathered(file):
        return b"".join([chunk async for chunk in file.achunks()])

    file = shelved.files.save(Trickle(DATA[:size]))
    assert file.size == size
    assert file.open().read() == asyncio.run(gathered(file)) == DATA[:size]


def test_a_reader_can_seek(shelved):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("big", DATA)
        archive.writestr("small", "last")
    with zipfile.ZipFile(shelved.files.save(packed.getvalue()).open()) as archive:
        assert (archive.read("small"), archive.read("big")) == (b"last", DATA)


def test_every_kind_of_source_gives_the_same_file(files, tmp_path):
    from starlette.datastructures import UploadFile

    def pieces():
        return (DATA[at : at + 300_000] for at in range(0, len(DATA), 300_000))

    async def body():
        for piece in pieces():
            yield piece
        yield b""

    (tmp_path / "in").write_bytes(b"header" + DATA)
    with open(tmp_path / "in", "rb") as opened:
        opened.read(6)
        unpacking = gzip.open(Trickle(gzip.compress(DATA, 0)))  # noqa: SIM115
        given = [DATA, bytearray(DATA), memoryview(DATA), opened, unpacking, pieces()]
        saved = [files.save(source) for source in given]
    for source in (DATA, UploadFile(io.BytesIO(DATA)), body()):
        saved.append(asyncio.run(files.asave(source)))
    assert [file.open().read() == DATA for file in saved] == [True] * 9


def test_what_is_not_bytes_is_refused_with_advice(files, tmp_path):
    from starlette.datastructures import UploadFile

    for source in ("bank.csv", tmp_path, io.StringIO("a,b"), io.StringIO(), ["a"], None):
        with pytest.raises(tarry.InvalidArgument, match="open a path with 'rb'"):
            files.save(source)
    with pytest.raises(tarry.InvalidArgument, match="await asave"):
        files.save(UploadFile(io.BytesIO(DATA)))
    with pytest.raises(tarry.InvalidArgument, match="only for reading"):
        files.save(b"").open("wb")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_spreadsheets_csv_reads_as_text(files, encoding):
    with files.save("name\r\nสมชาย\r\n".encode(encoding)).open("r", newline="") as text:
        assert list(csv.DictReader(text)) == [{"name": "สมชาย"}]


def test_a_name_is_only_a_label(tmp_path):
    app = tarry.App("memory://", files=tmp_path / "shelf")
    for name in ("../../outside.txt", str(tmp_path / "absolute.txt"), "C:\\ใบเสร็จ.csv"):
        assert app.files.save(b"x", name).name == name
    assert [app.files.save(b"x", name).name for name in ("", None)] == ["file", "file"]
    written = {path.parent for path in tmp_path.rglob("*") if path.is_file()}
    assert written == {tmp_path / "shelf" / "default"}


def test_a_file_is_a_value(files):
    file = files.save(b"x")
    assert copy.deepcopy(Report([file])) == Report([file])
    assert len({file, copy.copy(file), files.save(b"x")}) == 2


def test_a_file_cut_short_in_its_storage_is_an_error(tmp_path):
    file = tarry.App("memory://", files=str(tmp_path)).files.save(DATA)
    os.truncate(tmp_path / "default" / file.id, len(DATA) - 1)
    with pytest.raises(tarry.FileGone, match="truncated"):
        file.open().read()


def test_an_isolated_app_leaves_the_real_storage_alone(tmp_path):
    with isolated(tarry.App("memory://", files=str(tmp_path))) as app:
        assert app.files.save(b"x").open().read() == b"x"
    assert list(tmp_path.iterdir()) == []


def test_any_fsspec_url_can_hold_files_and_an_unknown_one_is_named(namespace):
    app = tarry.App("memory://", namespace=namespace, files="memory://bucket/uploads/")
    assert app.files.save(DATA).open().read() == DATA
    with pytest.raises(tarry.ConfigError, match=r"files= cannot be used.*nowhere"):
        tarry.App("memory://", files="nowhere://bucket").files.save(b"x")


def extra_mebibytes(cluster, size, folder=""):
    program = cluster.start(sys.executable, "-m", "tests.files.streaming", size, folder)
    assert program.popen.wait(900) == 0, program.log()
    return float(program.log())


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.stores("sqlite", soak="shared")
@SIZES
def test_a_large_file_streams_through_the_store_in_little_memory(mebibytes, cluster):
    assert extra_mebibytes(cluster, mebibytes) < 50


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.stores("sqlite")
@SIZES
def test_a_large_file_streams_through_a_folder_in_little_memory(mebibytes, cluster, tmp_path):
    assert extra_mebibytes(cluster, mebibytes, tmp_path / "shelf") < 50

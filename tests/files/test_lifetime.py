"""When files are refused, kept and deleted."""

import asyncio
import contextlib
import io
import itertools

import pytest

import tarry
from tarry._files.file import CHUNK
from tarry.testing import Clock, drain

pytestmark = pytest.mark.logic

DAY = 24 * 3600


def records(app):
    store = app._core.store
    return [r.key for prefix in ("file/", "chunk/") for r in store.scan(prefix, 99, values=False)]


class FileApp:
    def __init__(self, folder, external):
        self.folder = folder
        self.app = tarry.App("memory://", files=external and folder, max_file_size=3 * CHUNK)
        self.save = self.app.files.save

    def task(self, **options):
        def use(upload: tarry.File) -> None:
            upload.open().read()

        return self.app.task(use, name=repr(options), **options)

    def wait(self, seconds):
        drain(self.app)
        Clock(self.app).advance(seconds)
        drain(self.app)

    def remains(self):
        return records(self.app) + list(self.folder.glob("*/*"))


@pytest.fixture(params=[None, True], ids=["store", "folder"])
def file_app(request, tmp_path):
    return FileApp(tmp_path, request.param)


@pytest.mark.integration
def test_pruning_a_job_deletes_its_argument_and_its_result(app):
    @app.task(keep=0)
    def convert(upload: tarry.File) -> tarry.File:
        return app.files.save(upload.open())

    upload = app.files.save(bytes(CHUNK + 1))
    convert.enqueue(upload)
    assert drain(app)[0].result.size == CHUNK + 1
    assert len(records(app)) == 6
    drain(app)
    assert records(app) == []
    for use in (upload.open, lambda: convert.enqueue(upload)):
        with pytest.raises(tarry.FileGone):
            use()
    assert app.counts() == {}


def test_a_file_is_deleted_with_the_last_job_that_refers_to_it(file_app):
    file = file_app.save(b"rows")
    file_app.task(keep=60).enqueue(file)
    late = file_app.task().using(delay=3 * DAY).enqueue(file)
    file_app.wait(3 * DAY + 1)
    assert late.status().state == "succeeded"
    file_app.wait(DAY - 60)
    assert file.open().read() == b"rows"
    file_app.wait(120)
    assert file_app.remains() == []


def test_a_file_that_no_job_uses_is_deleted_after_a_day(file_app):
    file = file_app.save(b"rows")
    file_app.wait(DAY - 60)
    assert file.open().read() == b"rows"
    file_app.wait(120)
    assert file_app.remains() == []


def test_an_unused_file_is_deleted_a_day_after_the_clock_steps_back(file_app):
    file = file_app.save(b"rows")
    file_app.app._core.store.dialect.clock_offset -= 365 * DAY
    file_app.wait(DAY - 60)
    assert file.open().read() == b"rows"
    file_app.wait(120)
    assert file_app.remains() == []


def test_a_failed_job_keeps_its_files_and_those_of_its_steps_for_a_replay(file_app):
    broken = [True]

    def render() -> tarry.File:
        return file_app.save(b"pdf" if broken else b"rendered again")

    @file_app.app.task(attempts=1)
    def send(upload: tarry.File) -> bytes:
        pdf = tarry.current().step("render", render)
        assert not broken
        return upload.open().read() + pdf.open().read()

    job = send.enqueue(file_app.save(b"rows "))
    file_app.wait(20 * DAY)
    broken.clear()
    job.replay()
    file_app.wait(0)
    assert job.result() == b"rows pdf"
    file_app.wait(DAY + 1)
    assert file_app.remains() == []


def test_debounced_and_cancelled_calls_leave_nothing(file_app):
    debounced = file_app.task(debounce=2 * DAY)
    job, _ = (debounced.enqueue(file_app.save(version)) for version in (b"1", b"2"))
    file_app.task().enqueue(file_app.save(b"3")).cancel()
    file_app.wait(2 * DAY + 1)
    assert job.status().state == "succeeded"
    file_app.wait(31 * DAY)
    assert file_app.remains() == []


def test_a_file_over_the_limit_is_refused_without_being_read_to_its_end(file_app):
    assert file_app.save(bytes(3 * CHUNK)).size == 3 * CHUNK
    file_app.wait(DAY + 1)

    async def endless():
        while True:
            yield bytes(CHUNK // 2)

    measurable = io.BytesIO(bytes(3 * CHUNK + 1))
    for save in (
        lambda: file_app.save(measurable, "big.iso"),
        lambda: file_app.save(itertools.repeat(bytes(1000)), "big.iso"),
        lambda: asyncio.run(file_app.app.files.asave(endless(), "big.iso")),
    ):
        with pytest.raises(tarry.TooLarge, match=r"'big\.iso' is over max_file_size, 3,145,728"):
            save()
        assert file_app.remains() == []
    assert measurable.tell() == 0


def test_an_upload_that_breaks_off_leaves_nothing(file_app):
    def upload(error):
        yield bytes(2 * CHUNK)
        raise error

    with pytest.raises(ConnectionResetError):
        file_app.save(upload(ConnectionResetError))
    assert file_app.remains() == []
    with pytest.raises(SystemExit):  # as if the process had died
        file_app.save(upload(SystemExit))
    assert file_app.remains()
    file_app.wait(DAY + 1)
    assert file_app.remains() == []


def test_a_folder_that_cannot_be_reached_delays_only_the_deletion(tmp_path, caplog):
    url, folder = f"sqlite:///{tmp_path}/db", tmp_path / "files"
    with (
        contextlib.closing(tarry.App(url, files=str(folder))) as web,
        contextlib.closing(tarry.App(url)) as without_folder,
    ):
        web.files.save(b"outside")
        without_folder.files.save(b"inside")
        Clock(without_folder).advance(DAY + 1)
        job = without_folder.task(lambda: "ran").enqueue()
        drain(without_folder)
        assert job.result() == "ran"
        assert "has no files= URL" in caplog.text
        assert len(list(folder.glob("*/*"))) == 1

        Clock(web).advance(DAY + 3600)
        drain(web)
        assert records(web) + list(folder.glob("*/*")) == []

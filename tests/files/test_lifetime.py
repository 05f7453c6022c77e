"""When files are refused, kept and deleted."""

import asyncio
import contextlib
import io
import itertools

import pytest

import tarry
from tarry._files.file import CHUNK
from tarry.testing import Clock, drain

DAY = 24 * 3600


def records(app):
    store = app._core.store
    return [r.key for prefix in ("file/", "chunk/") for r in store.scan(prefix, 99, values=False)]


class Site:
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
def site(request, tmp_path):
    return Site(tmp_path, request.param)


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


def test_a_file_goes_with_the_last_job_that_refers_to_it(site):
    file = site.save(b"rows")
    site.task(keep=60).enqueue(file)
    late = site.task().using(delay=3 * DAY).enqueue(file)
    site.wait(3 * DAY + 1)
    assert late.status().state == "succeeded"
    site.wait(DAY - 60)
    assert file.open().read() == b"rows"
    site.wait(120)
    assert site.remains() == []


def test_a_file_that_no_job_takes_up_goes_after_a_day(site):
    file = site.save(b"rows")
    site.wait(DAY - 60)
    assert file.open().read() == b"rows"
    site.wait(120)
    assert site.remains() == []


def test_a_failed_job_keeps_its_files_and_those_of_its_steps_for_a_replay(site):
    broken = [True]

    def render() -> tarry.File:
        return site.save(b"pdf" if broken else b"rendered again")

    @site.app.task(attempts=1)
    def send(upload: tarry.File) -> bytes:
        pdf = tarry.current().step("render", render)
        assert not broken
        return upload.open().read() + pdf.open().read()

    job = send.enqueue(site.save(b"rows "))
    site.wait(20 * DAY)
    broken.clear()
    job.replay()
    site.wait(0)
    assert job.result() == b"rows pdf"
    site.wait(DAY + 1)
    assert site.remains() == []


def test_debounced_and_cancelled_calls_leave_nothing(site):
    debounced = site.task(debounce=2 * DAY)
    job, _ = (debounced.enqueue(site.save(version)) for version in (b"1", b"2"))
    site.task().enqueue(site.save(b"3")).cancel()
    site.wait(2 * DAY + 1)
    assert job.status().state == "succeeded"
    site.wait(31 * DAY)
    assert site.remains() == []


def test_a_file_over_the_limit_is_refused_without_being_read_to_its_end(site):
    assert site.save(bytes(3 * CHUNK)).size == 3 * CHUNK
    site.wait(DAY + 1)

    async def endless():
        while True:
            yield bytes(CHUNK // 2)

    measurable = io.BytesIO(bytes(3 * CHUNK + 1))
    for save in (
        lambda: site.save(measurable, "big.iso"),
        lambda: site.save(itertools.repeat(bytes(1000)), "big.iso"),
        lambda: asyncio.run(site.app.files.asave(endless(), "big.iso")),
    ):
        with pytest.raises(tarry.TooLarge, match=r"'big\.iso' is over max_file_size, 3,145,728"):
            save()
        assert site.remains() == []
    assert measurable.tell() == 0


def test_an_upload_that_breaks_off_leaves_nothing(site):
    def upload(error):
        yield bytes(2 * CHUNK)
        raise error

    with pytest.raises(ConnectionResetError):
        site.save(upload(ConnectionResetError))
    assert site.remains() == []
    with pytest.raises(SystemExit):  # as if the process had died
        site.save(upload(SystemExit))
    assert site.remains()
    site.wait(DAY + 1)
    assert site.remains() == []


def test_a_shelf_that_cannot_be_reached_delays_only_the_deletion(tmp_path, caplog):
    url, shelf = f"sqlite:///{tmp_path}/db", tmp_path / "shelf"
    with (
        contextlib.closing(tarry.App(url, files=str(shelf))) as web,
        contextlib.closing(tarry.App(url)) as without_shelf,
    ):
        web.files.save(b"outside")
        without_shelf.files.save(b"inside")
        Clock(without_shelf).advance(DAY + 1)
        job = without_shelf.task(lambda: "ran").enqueue()
        drain(without_shelf)
        assert job.result() == "ran"
        assert "has no files= URL" in caplog.text
        assert len(list(shelf.glob("*/*"))) == 1

        Clock(web).advance(DAY + 3600)
        drain(web)
        assert records(web) + list(shelf.glob("*/*")) == []

import contextlib
import sqlite3
from contextvars import Context, ContextVar
from pathlib import Path

import pytest

import tarry
from tarry._stores.contract import JobFilter
from tarry.testing import drain

OLD, NEW = "old key, for tests only " + "o" * 16, "new key, for tests only " + "n" * 16
PLACES = ["argument", "carried", "step", "result", "upload", "filename", "export", "debounced"]
SECRETS = {place: f"secret-{place}" for place in PLACES}
user = ContextVar("user")


@pytest.fixture
def deploy(url, namespace):
    """Makes one more version of the application, with the keys given."""
    with contextlib.ExitStack() as stack:

        def make(*keys, **options):
            app = tarry.App(url, namespace=namespace, encryption_keys=keys, **options)
            app.carry(user, str)

            @app.task(name="work", attempts=1)
            def work(text: str, upload: tarry.File) -> tuple[list[str], tarry.File]:
                step = tarry.current().step("think", lambda: SECRETS["step"])
                seen = [text, user.get(), step, SECRETS["result"], upload.open("r").read()]
                return [*seen, upload.name], app.files.save(SECRETS["export"].encode())

            @app.task(name="index", debounce=tarry.Debounce(60, per="text"))
            def index(text: str) -> None: ...

            return stack.enter_context(contextlib.closing(app))

        yield make


def start(app):
    def request():
        user.set(SECRETS["carried"])
        upload = app.files.save(SECRETS["upload"].encode(), SECRETS["filename"])
        app.send("index", {"text": SECRETS["debounced"]})
        file = {"$file": upload.id, "name": upload.name, "size": upload.size}
        return app.send("work", {"text": SECRETS["argument"], "upload": file}).id

    return Context().run(request)


def check(app, job_id):
    seen, export = app.job(job_id).result(0)
    assert [*seen, export.open("r").read()] == list(SECRETS.values())[:-1]


def leaked(app):
    """Which secrets anyone who reads the store can see."""
    store = app._core.store
    jobs = store.get([row.id for row in store.find(JobFilter(), 100)])
    raw = repr([jobs, store.scan("", 1000)])
    return {place for place, secret in SECRETS.items() if secret in raw}


@pytest.mark.stores("shared")
def test_the_store_holds_no_plaintext(deploy):
    app = deploy(NEW)
    job_id = start(app)
    drain(app)
    check(app, job_id)
    assert leaked(app) == set()

    careless = deploy()
    start(careless)
    drain(careless)
    assert leaked(careless) >= set(PLACES) - {"step"}  # a success deletes its steps


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("keys", [[NEW], []], ids=["encrypted", "plain"])
def test_the_disk_holds_no_plaintext_even_of_what_was_deleted(deploy, url, tmp_path, keys):
    app = deploy(*keys, files=str(tmp_path))
    database = Path(url.removeprefix("sqlite:///"))
    job_id = start(app)
    with contextlib.closing(sqlite3.connect(database)) as reader:
        reader.executescript(
            "BEGIN; SELECT * FROM sqlite_master"
        )  # keeps the log from being reused
        drain(app)
        check(app, job_id)
        paths = [*database.parent.glob("*-wal"), *tmp_path.glob("*/*")]
        raw = b"".join(path.read_bytes() for path in paths)
    found = {place for place, secret in SECRETS.items() if secret.encode() in raw}
    assert found == (set() if keys else set(PLACES))


@pytest.mark.stores("sqlite")
class TestKeys:
    def test_a_new_key_takes_over_while_the_old_one_still_reads(self, deploy):
        before = start(deploy(OLD))
        rotated = deploy(NEW, OLD)
        after = start(rotated)
        drain(rotated)
        for job_id in (before, after):
            check(deploy(NEW), job_id)
        with pytest.raises(tarry.DecryptionFailed):
            deploy(OLD).job(after).result()

    def test_encryption_can_be_turned_on_while_jobs_wait(self, deploy):
        job_id = start(deploy())
        drain(app := deploy(NEW))
        check(app, job_id)

    @pytest.mark.parametrize("keys", [[NEW], []], ids=["wrong", "missing"])
    def test_without_the_key_a_job_fails_clearly_and_can_be_replayed(self, deploy, keys):
        job_id = start(deploy(OLD))
        [status] = drain(deploy(*keys))
        assert (status.state, status.errors[0].type) == ("failed", "DecryptionFailed")
        assert "Add that key to encryption_keys" in status.errors[0].message

        app = deploy(NEW, OLD)
        app.job(job_id).replay()
        drain(app)
        check(app, job_id)

    def test_a_listing_works_without_the_key(self, deploy):
        start(app := deploy(OLD))
        drain(app)
        assert [status.result for status in deploy().jobs(state="succeeded")] == [None]

    @pytest.mark.parametrize("change", ["flipped", "swapped", "plain"])
    def test_an_altered_file_is_not_read(self, deploy, change):
        app = deploy(NEW)
        file, other = app.files.save(b"pay 100"), app.files.save(b"pay 999")
        store, key = app._core.store, f"chunk/{file.id}/0"
        data, others = (store.scan(f"chunk/{it.id}/", 1)[0].value for it in (file, other))
        flipped = data[:-1] + bytes([data[-1] ^ 1])
        wrong = {"flipped": flipped, "swapped": others, "plain": b"pay 999"}[change]
        store.transact(lambda tx: tx.put(key, wrong))
        with pytest.raises(tarry.DecryptionFailed, match="damaged or altered"):
            file.open().read()

    def test_a_key_read_from_a_file_may_end_in_a_newline(self, deploy):
        job_id = start(deploy(NEW + "\n"))
        drain(app := deploy(NEW.encode()))
        check(app, job_id)


@pytest.mark.parametrize("keys", [NEW, None, {NEW, OLD}, ["hunter2"], [None], [NEW, ""]])
def test_keys_that_cannot_be_meant_are_refused_and_not_shown(keys):
    with pytest.raises(tarry.ConfigError, match="key") as refusal:
        tarry.App("memory://", encryption_keys=keys)
    assert not any(secret in str(refusal.value) for secret in (NEW, "hunter2"))

import email
import email.policy
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from fastapi.testclient import TestClient

from hospital import core, seed, settings
from hospital.local.standins import StandIns
from hospital.models import connect
from hospital.web import api
from tarry import testing
from tarry._stores import open_store

in_one_database = pytest.mark.parametrize("site", ["one database"], indirect=True)


def mails(standins):
    files = sorted(standins.mailbox.glob("*.eml"))
    return [email.message_from_bytes(f.read_bytes(), policy=email.policy.default) for f in files]


def subjects(standins):
    return [mail["Subject"] for mail in mails(standins)]


def booking(**changes):
    day = str(core.today() + timedelta(3))
    patient = {"patient": "Bệnh nhân Mẫu ผู้ป่วย", "email": "patient@example.com"}
    return {"doctor_id": 1, "day": day, "slot": "09:00", **patient, **changes}


def period(**changes):
    day = core.today()
    return {"start": str(day - timedelta(60)), "end": str(day + timedelta(7)), **changes}


class Site:
    """The example inside the test's process, with real stand-ins. Jobs run at `drain`."""

    def __init__(self, standins, database):
        self.standins, self.database = standins, database
        self.tokens = seed.issue_tokens(database)
        self.admin, self.clerk, self.hanoi = (
            TestClient(api, headers={"Authorization": f"Bearer {token}"})
            for token in self.tokens.values()
        )

    def drain(self, **options):
        with ThreadPoolExecutor(1) as pool:  # Playwright keeps an event loop running on this thread
            return pool.submit(testing.drain, core.app, **options).result()

    def wait(self, duration=5):
        """Long enough for a first retry, by default."""
        testing.Clock(core.app).advance(duration)
        self.drain()

    def finish(self, client, accepted):
        """Run the job of a 202, and give its status as its owner sees it."""
        assert accepted.status_code == 202, accepted.text
        self.drain()
        return client.get(accepted.json()["url"]).json()

    def download(self, client, accepted):
        assert self.finish(client, accepted)["state"] == "succeeded"
        return client.get(accepted.json()["url"] + "/file").raise_for_status().content

    def sql(self, text, *parameters):
        with self.database.begin() as connection:
            result = connection.exec_driver_sql(text, parameters)
            return [tuple(row) for row in result] if result.returns_rows else None


@pytest.fixture
def site(tmp_path, monkeypatch, request):
    """The store is in memory. With `in_one_database`, it is in the hospital's file."""
    database = connect(f"sqlite:///{tmp_path}/hospital.db")
    seed.seed(database, appointments=120, employees=25)
    monkeypatch.setitem(core.sessions.kw, "bind", database)
    monkeypatch.setattr(settings, "ONE_DATABASE", hasattr(request, "param"))
    store = testing.isolated(core.app)
    if settings.ONE_DATABASE:
        store = core.app._core.replaced(open_store(str(database.url)))
    with StandIns(tmp_path) as standins, store:
        if settings.ONE_DATABASE:
            core.app._core.test_store = None  # or else the cache would ignore `connection=`
        for name, value in {**standins.settings, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        yield Site(standins, database)
    database.dispose()


@pytest.fixture
def central_worker(site):
    """A lookup waits for its job, so it needs a worker beside the test."""
    with core.app.worker(queues=["central"], cron=False):
        yield

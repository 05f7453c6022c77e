import email
import email.policy
from datetime import timedelta

import pytest
from fastapi.testclient import TestClient

from hospital import core, seed, settings
from hospital.local.standins import StandIns
from hospital.models import connect
from hospital.web import api
from tarry import testing


def mails(standins):
    files = sorted(standins.mailbox.glob("*.eml"))
    return [email.message_from_bytes(f.read_bytes(), policy=email.policy.default) for f in files]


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
        self.admin, self.clerk, self.hanoi = (
            TestClient(api, headers={"Authorization": f"Bearer {token}"})
            for token in seed.issue_tokens(database).values()
        )

    def drain(self, **options):
        return testing.drain(core.app, **options)

    def retry(self):
        testing.Clock(core.app).advance(5)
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
def site(tmp_path, monkeypatch):
    database = connect(f"sqlite:///{tmp_path}/hospital.db")
    seed.seed(database, appointments=120, employees=25)
    monkeypatch.setitem(core.sessions.kw, "bind", database)
    monkeypatch.setattr(settings, "ONE_DATABASE", False)
    with StandIns(tmp_path) as standins, testing.isolated(core.app):
        for name, value in {**standins.settings, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        yield Site(standins, database)
    database.dispose()

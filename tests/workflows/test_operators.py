"""Timelines, signals and replays through the CLI and the HTTP API."""

import json

import pytest

import tarry
from tarry.testing import drain
from tests.cli.test_commands import cli  # noqa: F401
from tests.web.support import READ, client_of, text

pytestmark = pytest.mark.stores("sqlite")


def declare_order(app, word="charge", **options):
    refund = app.task(lambda charge: None, name="refund")
    ship = app.task(lambda parcel: f"label {parcel}", name="ship")

    @app.task(name="order", attempts=1, **options)
    def order(card: str) -> object:
        run = tarry.current()
        run.step(tarry.Step(word, undo=refund), str, card)
        run.gather("ship", [ship.prepare(1), ship.prepare(2)])
        answer = run.receive("approval", timeout=3600)
        return run.step("decide", lambda: answer or 1 / 0)

    return order


def test_the_cli_shows_signals_and_replays_a_workflow(app, cli):  # noqa: F811
    job = declare_order(app).using(key="order:17").enqueue("visa")
    drain(app)
    lines = [" ".join(line.split()) for line in cli("job", "--key", "order:17").splitlines()]
    assert "reason waiting for the signal 'approval'" in lines
    assert lines[-3].startswith("charge step succeeded")
    assert lines[-3].endswith('s "visa"; undo: refund')
    assert lines[-2].endswith(
        f'["label 1","label 2"]; children: {" ".join(job.steps()[1].job_ids)}'
    )
    assert "for the signal approval; until 2" in lines[-1]

    assert job.id in cli("signal", "--key", "order:17", "approval", "False", "--id", "hook")
    assert cli.json("signal", job.id, "approval", "true", "--id", "hook")["duplicate"]
    drain(app)
    shown = cli("job", job.id)
    assert "undo: refund succeeded as job" in shown
    assert cli.json("job", job.id)["steps"][3]["error"]["type"] == "ZeroDivisionError"
    assert "has ended" in cli("signal", job.id, "approval", status=1)
    assert "has no step 'x'" in cli("replay", job.id, "--from-step", "x", status=1)
    assert cli("replay", "--task", "order", "--from-step", "x") == "Replayed 0 jobs.\n"
    cli("replay", job.id, "--from-step", "ship")
    assert job.steps() == []  # its first step had been undone


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("TRUE", True),
        ("-5", -5),
        ("007", "007"),
        ('"7"', "7"),
        ("ward 3", "ward 3"),
        ('{"a": 1}', {"a": 1}),
    ],
)
def test_the_cli_reads_a_value_as_json_or_text(app, cli, typed, value):  # noqa: F811
    job = app.task(lambda: tarry.current().receive("s"), name="wait").enqueue()
    assert "looks like JSON" in cli("signal", job.id, "s", "{a: 1}", status=1)
    assert "No such option" in cli("signal", job.id, "--kye", status=2)
    cli("signal", job.id, "s", typed)
    drain(app)
    assert job.result(0) == value


def test_a_webhook_signals_by_key_and_an_operator_replays_from_a_step(app):
    job = declare_order(app).using(key="order/17").enqueue("visa")
    drain(app)
    body = {"key": "order/17", "name": "approval", "value": {"by": "desk 4"}, "id": "hook"}
    with client_of(app) as client, client_of(app, READ) as reader:
        assert reader.post("/api/signals", json=body).status_code == 403
        assert client.post("/api/signals", json=body | {"key": "other"}).status_code == 404
        assert client.post("/api/signals", json=body | {"name": ""}).status_code == 400
        answers = [client.post("/api/signals", json=body).json() for _ in range(2)]
        assert answers == [{"job_id": job.id, "duplicate": repeat} for repeat in (False, True)]
        drain(app)
        steps = reader.get(f"/api/jobs/{job.id}/steps").json()["steps"]
        assert [s["value"] for s in steps] == ["visa", ["label 1", "label 2"], *[body["value"]] * 2]
        assert client.post(f"/api/jobs/{job.id}/signal", json={"name": "x"}).status_code == 409

        assert client.post(f"/api/jobs/{job.id}/replay?from_step=x").status_code == 400
        assert client.post(f"/api/jobs/{job.id}/replay?from_step=approval").status_code == 200
        client.post(f"/api/jobs/{job.id}/signal", json={"name": "approval", "value": 2})
    drain(app)
    assert job.result(0) == 2


def test_a_hidden_argument_hides_the_values_of_steps_and_signals(app, cli):  # noqa: F811
    job = declare_order(app, hide_args=["card"]).enqueue("4000 secret")
    job.signal("approval", "pin secret")
    drain(app)
    with client_of(app) as client:
        page = text(client.get(f"/jobs/{job.id}"))
        steps = client.get(f"/api/jobs/{job.id}/steps").json()
    shown = [page, json.dumps(steps), cli("job", job.id), json.dumps(cli.json("job", job.id))]
    assert not [one for one in shown if "4000 secret" in one]
    assert (steps["hidden"], {step["value"] for step in steps["steps"]}) == (True, {None})
    assert job.steps()[0].value == "4000 secret"

import json
import sys
from datetime import timedelta

import msgspec
import pytest

import tarry
from tarry._cli.main import main
from tarry._jobs.model.worker_record import WorkerRecord
from tarry.testing import Clock, drain
from tests.support.waiting import until


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*argv, status=0):
        monkeypatch.setattr(sys, "argv", ["tarry", *argv])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        assert (stopped.value.code or 0) == status, out + err
        return out + err

    return run


@pytest.fixture
def cli(run, url, namespace):
    """With no app loaded."""
    return lambda *argv, **options: run(*argv, "--url", url, "--namespace", namespace, **options)


def test_cron_explains_warns_and_lists_the_next_runs(run):
    out = run("cron", "* * 16 * *", "--after", "2030-01-01", "-n", "2").splitlines()
    assert out[1:3] == ["  Wed 2030-01-16 00:00:00+00:00", "  Wed 2030-01-16 00:01:00+00:00"]
    assert out[3].startswith("Warning: ")
    assert "1,440 runs" in out[3]
    shown = run("cron", "30 2 * * *", "--tz", "europe/berlin", "--after=2030-03-30 12:00", "--json")
    assert json.loads(shown)["next_runs"][:2] == [
        "2030-03-31T03:00:00+02:00",
        "2030-04-01T02:30:00+02:00",
    ]


def test_cron_names_what_is_wrong(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").touch()
    assert "hour field" in run("cron", "0 25 * * *", status=1)
    assert "in quotes" in run("cron", "0", "3", *["notes.txt"] * 3, status=2)
    assert "--after takes" in run("cron", "@daily", "--after", "1/2/2030", status=2)
    assert "--after must" in run("cron", "@daily", "--after", "9999-12-31", status=2)


@pytest.mark.stores("shared")
def test_schedules_are_managed_with_only_a_url(app, cli):
    ran = []
    app.cron("30 3 * * *", tz="Asia/Bangkok", name="nightly")(lambda: ran.append(1))
    drain(app)
    assert cli("schedules", "PAUSE", "nightly") == "Paused nightly.\n"
    (done,) = json.loads(cli("schedules", "trigger", "nightly", "--json"))
    drain(app)
    assert ran == [1]
    (listed,) = json.loads(cli("schedules", "--json"))
    assert (listed["state"], listed["last_run"]["job_id"]) == ("paused", done["job_id"])
    shown = json.loads(cli("schedules", "nightly", "--json"))
    assert shown == listed | {"history": [listed["last_run"]]}

    assert "no schedule is named 'typo'" in cli("schedules", "resume", "nightly", "typo", status=1)
    assert app.schedules.get("nightly").paused
    assert cli("schedules", "resume", "nightly") == "Resumed nightly.\n"
    assert "declared in code" in cli("schedules", "remove", "nightly", status=1)
    assert "name the schedule" in cli("schedules", "pause", status=2)


@pytest.mark.stores("sqlite")
def test_schedules_says_whether_it_ran_where_for_how_long_and_why_not(app, cli):
    clock = Clock(app)
    clock.move_to(clock.now() - timedelta(days=3))

    @app.cron("30 3 * * *", tz="Asia/Bangkok", name="nightly", attempts=1)
    def nightly():
        raise OSError("[red]disk\x1b[2J full")

    app.schedule("twin", nightly, cron="30 20 * * *")
    app.schedule("burst", nightly, cron="* 1 * * * *")
    drain(app, cron=True)
    clock.advance(timedelta(days=3))
    drain(app, cron=True)

    listing, shown = cli("schedules"), cli("schedules", "show", "nightly")
    assert "burst of 60 runs" in listing
    assert "2 schedules start in the minute of" in listing
    assert "03:30:00 +07: nightly, twin." in listing
    *_, failed, missed = shown.splitlines()
    for part in ("03:30:00 +07", "failed", " test ", "OSError: [red]disk\\x1b[2J full"):
        assert part in failed
    assert " ms " in failed or " s " in failed
    for part in ("missed", "2 ticks, until", "no worker fired it in time"):
        assert part in missed
    assert "\x1b" not in listing + shown


@pytest.mark.stores("shared")
def test_check_needs_no_worker_to_say_what_is_wrong(app, cli):
    work = app.task(name="work")(lambda: None)
    strict = ("check", "--overdue-after", "0.1", "--stalled-after", "0.1")
    with app.worker():
        assert cli(*strict) == cli("check", "--local") == "OK\n"
    work.enqueue()
    due = app.schedules.add("beat", work, every=0.1).next_run.timestamp()
    until(lambda: app._core.store.now() > due + 0.1)

    found = json.loads(cli(*strict, "--json", status=1))

    assert not found["ok"]
    assert [(problem["kind"], problem["subject"]) for problem in found["problems"]] == [
        ("no_worker", None),
        ("schedule_overdue", "beat"),
        ("queue_stalled", "default"),
    ]
    app.schedules.pause("beat")
    app.queue("default").pause()
    assert cli(*strict, status=1) == "Problem: no worker is alive\n"


@pytest.mark.stores("sqlite")
def test_check_local_counts_only_a_live_worker_on_this_host(app, cli):
    def register(age):
        worker = WorkerRecord("w", "elsewhere", 1, (), 1, 600, seen=app._core.store.now() - age)
        app._core.store.transact(lambda tx: tx.put("worker/w", msgspec.json.encode(worker)))

    register(0)
    assert cli("check") == "OK\n"
    assert "no worker is alive on " in cli("check", "--local", status=1)
    register(1200)
    assert "the last was seen 20 min ago" in cli("check", status=1)


@pytest.mark.stores("sqlite")
def test_check_with_the_app_sees_a_schedule_that_other_services_take_for_removed(
    app, url, namespace, run, cli, monkeypatch
):
    clock = Clock(app)
    clock.move_to(clock.now() - timedelta(hours=2))
    app.cron("@hourly", name="hourly")(lambda: None)
    with app.worker(cron=False):
        until(lambda: app.schedules.get("hourly").state != "new")
    monkeypatch.setattr("tarry._cli.options.load_app", lambda spec: tarry_app)
    tarry_app = tarry.App(url, namespace=namespace)
    tarry_app.cron("@hourly", name="hourly")(lambda: None)

    other_service = tarry.App(url, namespace=namespace)
    with other_service.worker():
        until(lambda: app.schedules.get("hourly").state == "undeclared")
        assert cli("check") == "OK\n"
        assert "no running worker declares it" in run("check", "--app", "mine", status=1)
    other_service.close()

"""What reaches the app's own log handlers, and the worker's two formats."""

import json
import logging
import subprocess
import sys
import traceback
from decimal import Decimal

import pydantic
import pytest

import tarry
from tarry._worker import logs
from tarry.testing import drain

pytestmark = pytest.mark.logic

SECRET = "synthetic-" + "secret"


class Form(pydantic.BaseModel):
    age: int


@pytest.fixture
def with_variables():
    """The output of a handler that shows each frame's variables, as error trackers do."""
    lines = []

    class Handler(logging.Handler):
        def emit(self, record):
            lines.append(repr(vars(record)))
            if record.exc_info:
                shown = traceback.TracebackException(*record.exc_info, capture_locals=True)
                lines.extend(shown.format())

    logging.getLogger("tarry").addHandler(handler := Handler())
    yield lambda: "".join(lines)
    logging.getLogger("tarry").removeHandler(handler)


def test_each_failed_attempt_is_one_record_with_the_real_exception(app, caplog):
    errors = [ValueError("two\nlines"), OSError("first")]
    last, first = errors

    @app.task(attempts=2, queue="wards")
    def admit():
        raise errors.pop()

    job = admit.enqueue()
    drain(app, retry_now=True)

    found = [(r.levelname, r.exc_info[1], r.job_id, r.queue, r.attempt) for r in caplog.records]
    assert found == [("WARNING", first, job.id, "wards", 1), ("ERROR", last, job.id, "wards", 2)]
    assert caplog.messages[1].endswith(r"failed its last attempt: ValueError: two\nlines")


def test_a_snooze_logs_nothing(app, caplog):
    @app.task
    def later():
        raise tarry.Snooze(60)

    later.enqueue()
    assert len(drain(app)) == 1
    assert caplog.records == []


@pytest.mark.parametrize("hidden", [True, False])
def test_a_handler_sees_no_variables_of_a_job_with_hidden_arguments(app, with_variables, hidden):
    def connect(copy):
        raise OSError("refused")

    @app.task(attempts=1, hide_args=hidden)
    def log_in(password):
        try:
            connect(password)
        except OSError as error:
            raise ExceptionGroup("no login", [error]) from None

    log_in.enqueue(SECRET)
    drain(app)

    assert 'raise OSError("refused")' in with_variables()
    assert (SECRET in with_variables()) is not hidden


def test_arguments_that_cannot_be_decoded_are_not_quoted(app, with_variables):
    def lenient(form): ...

    def strict(form: Form): ...

    app.task(lenient, name="register").enqueue({"age": SECRET})
    del app._engine.tasks["register"]  # a deploy changes the task
    app.task(strict, name="register")
    drain(app)

    assert "must be an int" in with_variables()
    assert SECRET not in with_variables()


def as_json(**extra):
    record = logging.getLogger("shop").makeRecord("shop", 20, "", 0, "paid", (), None, extra=extra)
    text = logs._JsonFormatter().format(record)
    assert text.isprintable()
    return json.loads(text)


def test_json_keeps_extra_fields_whatever_their_values():
    class Broken:
        def __str__(self):
            raise RuntimeError

    loop = []
    loop.append(loop)
    text = 'ก"\n\u2028\x9b'
    line = as_json(order={"id": 7}, sum=Decimal("1.5"), text=text, loop=loop, broken=Broken())

    assert (line["order"], line["sum"], line["text"]) == ({"id": 7}, "1.5", text)
    assert (line["loop"], line["broken"]) == ("[[...]]", "(a Broken that could not be shown)")


def test_an_extra_field_cannot_replace_the_level():
    line = as_json(level="gold")
    assert (line["level"], line["extra_level"]) == ("info", "gold")


PROGRAM = """
import logging.config, os, time, tarry

def configure():
    logging.config.dictConfig({
        "version": 1,
        "formatters": {"own": {"format": "own %(levelname)s %(message)s"}},
        "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "own"}},
        "root": {"handlers": ["console"], "level": "INFO"},
    })

configure()
app = tarry.App("sqlite:///jobs.db")
app.on_start(configure)

@app.task(attempts=1)
def broken():
    raise ValueError("no such ward")

@app.task(attempts=1, timeout=0.2)
def slow():
    time.sleep(60)

@app.task(on_crash="fail")
def crash():
    os._exit(9)
"""


def burst(folder, tasks, *flags):
    (folder / "clinic.py").write_text(PROGRAM)
    app = tarry.App(f"sqlite:///{folder}/jobs.db")
    for task in tasks:
        app.send(f"clinic.{task}")
    app.close()
    command = [sys.executable, "-m", "tarry", "worker", "clinic:app", "--burst", "-p1", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


@pytest.mark.slow
def test_after_a_default_dict_config_each_kind_of_failure_is_logged_once(tmp_path):
    log = burst(tmp_path, ["broken", "slow", "crash"])

    errors = [line.split(": ")[1] for line in log.splitlines() if line.startswith("own ERROR")]
    assert sorted(errors) == ["Crashed", "TimeoutError", "ValueError"], log
    assert log.count("in broken") == 1


@pytest.mark.slow
def test_a_format_that_was_asked_for_outlasts_a_dict_config_in_on_start(tmp_path):
    lines = map(json.loads, burst(tmp_path, ["broken"], "--log-format", "json").splitlines())

    (error,) = [line for line in lines if line["level"] == "error"]
    assert (error["queue"], error["error_type"]) == ("default", "ValueError")
    assert "in broken" in error["traceback"]


def test_the_logger_can_still_be_disabled_by_name(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("tarry"), "disabled", True)
    logging.getLogger("tarry").error("unwanted")
    assert caplog.records == []

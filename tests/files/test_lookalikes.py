"""Only a `File` refers to a file. A dict with the same keys is plain data."""

import sqlite3
import uuid
from contextlib import closing
from contextvars import Context, ContextVar
from dataclasses import dataclass

import msgspec
import pytest

import tarry
from tarry._codec import file_ids
from tarry.testing import Clock, drain

pytestmark = pytest.mark.logic

DAY = 24 * 3600


@pytest.fixture
def local():
    return tarry.App("memory://")


def as_dict(file):
    return {"$file": file.id, "name": file.name, "size": file.size}


def is_kept(app, file):
    """Whether the file outlasts the day after which a file without a job is deleted."""
    Clock(app).advance(DAY + 60)
    drain(app)
    try:
        return file.open().read() == b"rows"
    except tarry.FileGone:
        return False


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("by_name", [True, False])
def test_a_dict_stays_a_dict_in_arguments_context_steps_and_results(local, exists, by_name):
    file = local.files.save(b"rows")
    body = as_dict(file) | ({} if exists else {"$file": str(uuid.uuid4())})
    carried = ContextVar("carried")
    local.carry(carried, dict)

    @local.task(name="echo", keep=9 * DAY)
    def echo(body: dict, **extra: str) -> list:
        return [body, extra, carried.get(), tarry.current().step("copy", lambda: body)]

    def enqueue():
        carried.set(body)
        args = {"body": body, "$file": body["$file"]}
        return local.send("echo", args) if by_name else echo.enqueue(**args)

    job = Context().run(enqueue)
    drain(local)
    assert not is_kept(local, file)
    assert job.result() == [body, {"$file": body["$file"]}, body, body]


def test_a_dict_can_be_the_result_of_complete(tmp_path):
    body = {"$file": str(uuid.uuid4())}
    with closing(tarry.App(f"sqlite:///{tmp_path}/db")) as app:

        @app.task(attempts=1)
        def finish() -> dict:
            with closing(sqlite3.connect(tmp_path / "db")) as connection, connection:
                tarry.current().complete(connection=connection, result=body)

        job = finish.enqueue()
        drain(app)
        assert job.result() == body


@pytest.mark.parametrize("as_given", [lambda file: file, as_dict], ids=["File", "dict"])
def test_what_is_sent_for_a_file_parameter_is_kept_beside_a_dict_that_is_not(local, as_given):
    @local.task(name="use", keep=9 * DAY)
    def use(upload: tarry.File, body: dict) -> None: ...

    upload, other = local.files.save(b"rows"), local.files.save(b"rows")
    local.send("use", {"upload": as_given(upload), "body": as_dict(other)})
    drain(local)
    assert (is_kept(local, upload), is_kept(local, other)) == (True, False)


def test_for_an_unknown_task_only_a_file_object_is_a_file(local):
    upload, other = local.files.save(b"rows"), local.files.save(b"rows")
    local.send("elsewhere", {"upload": upload, "body": as_dict(other)}, delay=9 * DAY)
    assert (is_kept(local, upload), is_kept(local, other)) == (True, False)


@dataclass
class Upload:
    item: tarry.File
    pages: int


class Event(msgspec.Struct):
    item: dict
    pages: str
    source: str = msgspec.field(name="$file")


def test_json_from_another_program_is_read_by_the_signature(local):
    def use(upload: tarry.File, either: Upload | Event) -> None: ...

    upload, other = local.files.save(b"rows"), local.files.save(b"rows")
    either = {"item": as_dict(other), "pages": "two", "$file": other.id}
    text = msgspec.json.format(msgspec.json.encode({"upload": as_dict(upload), "either": either}))
    signature = local._core.codec.signature(use, "use")
    data = signature.normalize(text)
    assert file_ids(data) == [upload.id]
    event = Event(as_dict(other), "two", other.id)
    assert signature.decode(data) == ((), {"upload": upload, "either": event})
    values = local._core.codec.value(Event)
    assert values.decode(values.encode(event, "it"), "it") == event

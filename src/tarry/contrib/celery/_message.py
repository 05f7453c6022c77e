"""A Celery message, and the job that holds it.

The job's arguments are the texts that Celery makes for monitors, so the dashboard decodes no
message and honours `argsrepr`. The message itself is beside them in the payload.
"""

import base64
import hashlib
from datetime import UTC, datetime
from typing import Any

import msgspec
from celery.utils.saferepr import saferepr
from kombu import compression, serialization
from kombu.utils import json

from tarry._core import checks
from tarry._core.core import Core
from tarry._errors import TooLarge
from tarry._jobs.features.callbacks import CallbackMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._stores.contract import NewJob
from tarry.contrib.celery import _internals

FOLLOW_UP_TASK = "celery.follow_up"
URGENT = 100  # the priority of tarry's own jobs; those of Celery tasks are lower

_LONGEST_ID = 200  # bytes; a job's key also has room for a suffix
_PLAIN = (str, int, float, list, dict)
_PROTOCOL_1_HEADERS = ("task", "id", "retries", "eta", "expires", "timelimit", "group_index")


def check_size(core: Core, data: bytes, what: str) -> None:
    # MariaDB takes packets of 16 MiB, and bytes can double on their way.
    limit = 64 if len(data) <= 6 << 20 or "mysql" not in type(core.store).__module__ else 6
    if len(data) > limit << 20:
        raise TooLarge(f"{what} is over {limit} MiB: pass a reference to the data instead")


def key_of(celery_id: object) -> str:
    """An id of Celery's as a job's key. The caller chooses it, so it may be any text."""
    text = str(celery_id)
    if text.isprintable() and 0 < len(text.encode()) <= _LONGEST_ID:
        return text
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def timestamp(text: str | None) -> float | None:
    if not text:
        return None
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


class _Packed(msgspec.Struct, omit_defaults=True, gc=False):
    head: str  # in kombu's JSON, which keeps the types of headers
    body: str
    base64: bool = False


class _WithMessage(msgspec.Struct, gc=False):
    message: _Packed | None = None


_dump_json = json.JSONEncoder(separators=(",", ":")).encode
_decode = msgspec.json.Decoder(_WithMessage).decode


class TaskMessage(msgspec.Struct):
    headers: dict[str, Any]
    properties: dict[str, Any]
    content_type: str
    content_encoding: str
    body: Any  # str or bytes

    @classmethod
    def of(cls, raw: dict[str, Any], accept: set[str] | None = None) -> "TaskMessage | None":
        """From kombu's dict, or None if that is no task. `accept` limits what may be decoded."""
        properties = {k: v for k, v in raw["properties"].items() if isinstance(v, _PLAIN)}
        content = raw["content-type"], raw["content-encoding"], raw["body"]
        message = cls(raw["headers"], properties, *content)
        if "task" not in message.headers:  # protocol 1 has everything in the body
            body = message.load_body({message.content_type} if accept is None else accept)
            if not (isinstance(body, dict) and "task" in body):
                return None
            message.headers = {name: body.get(name) for name in _PROTOCOL_1_HEADERS} | {
                "retries": body.get("retries", 0),
                "group": body.get("group") or body.get("taskset"),
                "argsrepr": saferepr(body.get("args", ())),
                "kwargsrepr": saferepr(body.get("kwargs", {})),
                **message.headers,
            }
        return message if message.headers.get("id") else None

    @classmethod
    def unpack(cls, core: Core, payload: bytes) -> "TaskMessage | None":
        """None for a job that was not sent through Celery."""
        if (packed := _decode(core.cipher.open(payload)).message) is None:
            return None
        body = base64.b64decode(packed.body) if packed.base64 else packed.body
        headers, properties, content_type, encoding = _load_json(packed.head)
        return cls(headers, properties, content_type, encoding, body)

    def pack(self, core: Core, shown: dict[str, Any]) -> bytes:
        head = _dump_json([self.headers, self.properties, self.content_type, self.content_encoding])
        if isinstance(self.body, str) and self.body.isascii():
            packed = _Packed(head, self.body)
        else:
            data = self.body.encode() if isinstance(self.body, str) else self.body
            packed = _Packed(head, base64.b64encode(data).decode(), base64=True)
        return core.cipher.seal(msgspec.json.encode({"args": shown, "message": packed}))

    def load_body(self, accept: set[str]) -> Any:
        body, method = self.body, self.headers.get("compression")
        if (
            isinstance(body, str)
            and not method
            and _internals.is_plain_json(self.content_type, accept)
        ):
            return _load_json(body)
        if method:
            body = compression.decompress(body, method)
        return serialization.loads(body, self.content_type, self.content_encoding, accept=accept)

    def load_call(self, accept: set[str]) -> tuple[Any, Any, dict[str, Any]]:
        """Return the arguments, the keyword arguments, and what follows the task in its canvas."""
        body = self.load_body(accept)
        if isinstance(body, dict):
            canvas = {name: body.get(name) for name in ("callbacks", "errbacks", "chord", "chain")}
            return body.get("args", ()), body.get("kwargs", {}), canvas
        args, kwargs, canvas = body
        return args, kwargs, canvas or {}

    def job(self, core: Core, job_id: str, queue: str, low_first: bool) -> NewJob:
        headers = self.headers
        task = checks.name(headers["task"], "a task's name")
        shown = {
            "args": checks.printable(str(headers.get("argsrepr") or "()")),
            "kwargs": checks.printable(str(headers.get("kwargsrepr") or "{}")),
            "retries": int(headers.get("retries") or 0),
        }
        payload = self.pack(core, shown)
        check_size(core, payload, f"the message for {task}")
        metadata = JobMetadata(timestamp(headers.get("expires")), key=key_of(headers["id"]))
        if hard_limit := (headers.get("timelimit") or [None])[0]:
            metadata.timeout = checks.seconds(hard_limit, "time_limit")
        metadata.of(CallbackMetadata).on_cancel = FOLLOW_UP_TASK
        priority = max(min(int(self.properties.get("priority") or 0), URGENT - 1), 1 - URGENT)
        return NewJob(
            job_id, task, checks.name(queue, "a queue"), -priority if low_first else priority,
            payload, metadata=metadata.dump(), at=timestamp(headers.get("eta")), min_format=2,
        )  # fmt: skip


def _load_json(text: str) -> Any:
    """The same as kombu's `loads`."""
    if '"__type__"' not in text:
        try:
            return msgspec.json.decode(text)  # several times faster
        except msgspec.DecodeError:  # NaN, or half of a surrogate pair
            pass
    return json.loads(text)

"""A job as a broker's message. envelope.schema.json describes it for other languages."""

import re
from datetime import datetime
from typing import Annotated
from uuid import UUID

import msgspec

from tarry._codec import MAX_BYTES
from tarry._core import checks
from tarry._core.cipher import Cipher
from tarry._errors import InvalidArgument, TooLarge
from tarry._jobs.model import policy
from tarry._jobs.model.policy import owner_name

VERSION = 1
MAX_MESSAGE = 3 << 20

_Instant = Annotated[datetime, msgspec.Meta(tz=True)]
_is_canonical_uuid = re.compile("[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}").fullmatch
_ABSENT = msgspec.Raw(b"null")


class Envelope(msgspec.Struct, omit_defaults=True, gc=False):
    version: int
    id: str
    task: str
    args: msgspec.Raw = _ABSENT
    context: msgspec.Raw = _ABSENT
    sealed: bytes | None = None  # args and context, encrypted
    priority: int | None = None
    owner: str | int | None = None
    run_at: _Instant | None = None
    expires_at: _Instant | None = None

    def arguments(self) -> bytes:
        return b"{}" if self.args == _ABSENT else bytes(self.args)

    def payload(self, cipher: Cipher) -> bytes:
        """The call in its stored form."""
        return self.sealed or cipher.seal(
            b'{"args":%b}' % self.arguments()
            if self.context == _ABSENT
            else b'{"args":%b,"context":%b}' % (self.arguments(), self.context)
        )


class _Versioned(msgspec.Struct):
    version: int


dump = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Envelope).decode


def load(body: bytes) -> Envelope:
    """Parse a message. Raises `InvalidArgument` or `TooLarge`, which never quote the arguments."""
    if len(body) > MAX_MESSAGE:
        raise TooLarge(f"it has {len(body):,} bytes, and the limit is 3 MiB")
    try:
        envelope = _parse(body.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError:
        raise InvalidArgument("it is not UTF-8 text") from None
    except RecursionError:
        raise TooLarge("it is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise InvalidArgument(str(error)) from None
    if not _is_canonical_uuid(envelope.id):
        try:
            envelope.id = str(msgspec.convert(envelope.id, UUID))
        except msgspec.ValidationError:
            raise InvalidArgument("id must be a UUID") from None
    checks.name(envelope.task, "task")
    _check_object(envelope.args, "args")
    _check_object(envelope.context, "context")
    if envelope.priority is not None:
        policy.priority(envelope.priority)
    if envelope.owner is not None:
        owner_name(envelope.owner)
    if envelope.run_at:
        checks.instant(envelope.run_at, "run_at")
    return envelope


def _parse(text: str) -> Envelope:
    try:
        envelope = _decode(text)
    except msgspec.ValidationError:
        # Another version may have other fields, so report a wrong version first.
        _check_version(msgspec.json.decode(text, type=_Versioned).version)
        raise
    _check_version(envelope.version)
    return envelope


def _check_version(version: int) -> None:
    if version != VERSION:
        raise InvalidArgument(f"it has version {version}, and this worker reads version {VERSION}")


def _check_object(value: msgspec.Raw, what: str) -> None:
    if len(value) > MAX_BYTES:
        raise TooLarge(f"{what} is over 1 MiB")
    if value != _ABSENT and memoryview(value)[0] != ord("{"):
        raise InvalidArgument(f"{what} must be a JSON object")

"""Remote control: commands for the workers and their replies, as short-lived records."""

from typing import Any

import msgspec
from kombu import serialization

from tarry._core.core import Core
from tarry._core.ids import new_id
from tarry._core.paging import records
from tarry._stores.contract import Transaction

CHANNEL = "celery.control"
_COMMANDS, _REPLIES = "celery/command/", "celery/reply/"
_KEPT = 30.0


class Letter(msgspec.Struct, array_like=True):
    content_type: str
    content_encoding: str
    body: bytes
    ticket: str | None = None  # of the command that it answers

    @classmethod
    def of(cls, content_type: str, encoding: str, body: str | bytes) -> "Letter":
        return cls(content_type, encoding, body.encode() if isinstance(body, str) else body)

    def load(self, accept: set[str]) -> Any:
        content = self.body, self.content_type, self.content_encoding
        return serialization.loads(*content, accept=accept)


def _put(core: Core, prefix: str, letter: Letter) -> None:
    key, value = prefix + new_id(), core.cipher.seal(msgspec.msgpack.encode(letter))

    def decide(tx: Transaction) -> None:
        tx.put(key, value, tx.now + _KEPT)

    core.store.transact(decide)


def _read(core: Core, prefix: str) -> dict[str, Letter]:
    return {
        record.key: msgspec.msgpack.decode(core.cipher.open(record.value), type=Letter)
        for record in records(core.store, prefix)
    }


def send_command(core: Core, letter: Letter) -> None:
    _put(core, _COMMANDS, letter)
    core.store.publish(CHANNEL)


def commands(core: Core) -> dict[str, Letter]:
    return _read(core, _COMMANDS)


def send_reply(core: Core, client: str, letter: Letter) -> None:
    _put(core, f"{_REPLIES}{client}/", letter)


def take_reply(core: Core, client: str) -> Letter | None:
    for key, letter in _read(core, f"{_REPLIES}{client}/").items():
        core.store.transact(lambda tx, key=key: tx.delete(key))  # type: ignore[misc]
        return letter
    return None

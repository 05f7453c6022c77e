"""The key of a call, which `per=`, `fair=` and `ordered=` name."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from tarry._codec import encode_by_value, without_mark
from tarry._core import checks
from tarry._core.carried import UNSET
from tarry._core.core import Core
from tarry._errors import InvalidArgument
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.payload import Payload
from tarry._jobs.model.policy import ALL_ARGUMENTS

KEY_COMES_LATER = "-"  # in `JobMetadata.keyed`, so that the hooks see the job at its enqueue
_LONGEST_LABEL = 60
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Key(NamedTuple):
    """Equal values give one key in any task. So do a number and its text."""

    value: Any
    text: str

    @property
    def digest(self) -> str:
        return digest_of(self.text)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


class KeyPath(NamedTuple):
    source: Literal["parameter", "carried", "owner"]
    name: str
    attributes: tuple[str, ...] = ()

    @staticmethod
    def declare(core: Core, task: Definition, text: str, option: str) -> "KeyPath":
        name, *attributes = checks.name(text, option).split(".")
        if task.item and name != task.item.parameter:
            is_other = name in core.carried.variables or name == "owner"
            if name in task.item.fields or not is_other:
                name, attributes = task.item.parameter, [name, *attributes]
        task.has_key_paths = True
        if name in task.signature.names:
            return KeyPath("parameter", name, tuple(attributes))
        if name in core.carried.variables:
            return KeyPath("carried", name, tuple(attributes))
        if text == "owner":
            return KeyPath("owner", name)
        raise InvalidArgument(
            f"{task.function.__name__}() has no parameter {name!r}, which {option} names. It can "
            'also name "owner", or a variable that app.carry() was given before this task'
        )

    def is_known(self, settings: CallSettings) -> bool:
        """False if the job may still inherit its key, as the child of a workflow does its owner."""
        return self.source != "owner" or settings.owner is not None

    def of_call(self, core: Core, task: Definition, args: bytes, settings: CallSettings) -> Key:
        """In the producer, from the caller's own objects if it still has them."""
        if self.source == "owner":
            return _key(core, settings.owner)
        if self.source == "carried":
            value = core.carried.variables[self.name].get()
            return _key(core, None if value is UNSET else self._follow(task, value))
        if settings.given is None:
            return self.of_payload(core, task, Payload(msgspec.Raw(args)), None)
        value = settings.given.get(self.name, task.signature.default(self.name))
        return _key(core, self._follow(task, value))

    def of_payload(self, core: Core, task: Definition, call: Payload, owner: str | None) -> Key:
        """From a stored job. It loads no reference, and so cannot read an attribute of one."""
        if self.source == "owner":
            return _key(core, owner)
        fields = call.context if self.source == "carried" else _decode_fields(call.args)
        if stored := (fields or {}).get(self.name):
            return _key(core, self._follow(task, _untag(msgspec.json.decode(without_mark(stored)))))
        default = task.signature.default(self.name) if self.source == "parameter" else None
        return _key(core, self._follow(task, default))

    def _follow(self, task: Definition, value: Any) -> Any:
        for name in self.attributes if value is not None else ():
            try:
                value = value[name] if isinstance(value, Mapping) else getattr(value, name)
            except (AttributeError, KeyError):
                raise InvalidArgument(
                    f"{task.function.__name__}(): {self.name!r} has no attribute {name!r}, "
                    "which the task uses as its key"
                ) from None
        return value

    def label(self, core: Core, task: Definition, key: Key) -> str:
        """What operators see of a key. Only its digest, if the value must stay private."""
        is_hidden = self.source == "parameter" and {self.name, ALL_ARGUMENTS} & {
            *task.policy.hidden
        }
        if is_hidden or core.cipher.active:
            return f"#{key.digest[:8]}"
        return checks.printable(key.text[:_LONGEST_LABEL])


def _key(core: Core, value: Any) -> Key:
    if type(value) in (str, int):
        return Key(value, str(value))
    encoded = without_mark(encode_by_value({"key": value}, "a job", core.codec.registry))
    plain = _untag(msgspec.json.decode(encoded)["key"])
    is_text = isinstance(plain, str)
    return Key(value, plain if is_text else msgspec.json.encode(plain, order="sorted").decode())


def _untag(data: Any) -> Any:
    """A value without an annotation is stored with its type, and one with an annotation is not."""
    if isinstance(data, list):
        return list(map(_untag, data))
    if not isinstance(data, dict):
        return data
    if "$type" in data and "value" in data:
        return _untag(data["value"])
    return {name: _untag(value) for name, value in data.items()}

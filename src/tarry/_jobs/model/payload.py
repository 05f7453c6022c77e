"""The stored form of a call: {"args": {...}, "context": {...}}, encrypted if the app has keys."""

import msgspec

from tarry._codec import MAX_BYTES, needs_format_2
from tarry._core.core import Core
from tarry._errors import InvalidArgument, TooLarge


class Payload(msgspec.Struct, gc=False):
    args: msgspec.Raw
    context: dict[str, msgspec.Raw] | None = None


_decode = msgspec.json.Decoder(Payload).decode


def pack_call(core: Core, task: str, queue: str, args: bytes) -> tuple[bytes, int]:
    """Return the payload, and the `min_format` that its values need."""
    min_format = 2 if needs_format_2(args) else 1
    if core.carried.variables and (captured := core.carried.capture(task, queue)):
        context = msgspec.json.encode(captured)
        if len(context) > MAX_BYTES:
            raise TooLarge("the carried values are over 1 MiB")
        if any(needs_format_2(bytes(value)) for value in captured.values()):
            min_format = 2
        return core.cipher.seal(b'{"args":%b,"context":%b}' % (args, context)), min_format
    return core.cipher.seal(b'{"args":%b}' % args), min_format


def unpack(core: Core, data: bytes) -> Payload:
    try:
        return _decode(core.cipher.open(data))
    except msgspec.DecodeError:
        raise InvalidArgument("the job's stored payload is not a call") from None

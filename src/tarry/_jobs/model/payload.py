"""The stored form of a call: {"args": {...}, "context": {...}}, encrypted if the app has keys."""

import msgspec

from tarry._codec import MAX_BYTES
from tarry._core.core import Core
from tarry._errors import InvalidArgument, TooLarge


class Payload(msgspec.Struct, gc=False):
    args: msgspec.Raw
    context: dict[str, msgspec.Raw] | None = None


_decode = msgspec.json.Decoder(Payload).decode


def pack(core: Core, task: str, queue: str, args: bytes) -> bytes:
    if core.carried.variables and (captured := core.carried.capture(task, queue)):
        context = msgspec.json.encode(captured)
        if len(context) > MAX_BYTES:
            raise TooLarge("the carried values are over 1 MiB")
        return core.cipher.seal(b'{"args":%b,"context":%b}' % (args, context))
    return core.cipher.seal(b'{"args":%b}' % args)


def unpack(core: Core, data: bytes) -> Payload:
    try:
        return _decode(core.cipher.open(data))
    except msgspec.DecodeError:
        raise InvalidArgument("the job's stored payload is not a call") from None

"""Values to JSON and back, guided by annotations: what goes in comes out, or encoding raises."""

from tarry._codec.codec import Codec
from tarry._codec.custom import MissingReference
from tarry._codec.file_ids import FILE_KEY, file_ids
from tarry._codec.loose import encode_loose
from tarry._codec.nodes import MAX_BYTES, MAX_DEPTH
from tarry._codec.signature import Signature
from tarry._codec.values import ValueCodec

__all__ = [
    "FILE_KEY",
    "MAX_BYTES",
    "MAX_DEPTH",
    "Codec",
    "MissingReference",
    "Signature",
    "ValueCodec",
    "encode_loose",
    "file_ids",
]

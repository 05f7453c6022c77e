"""Encoding values as JSON by their annotations. A value decodes as equal, or encoding raises."""

from tarry._codec.by_value import encode_by_value
from tarry._codec.codec import Codec
from tarry._codec.custom import MissingReference
from tarry._codec.file_ids import FILE_KEY, file_ids
from tarry._codec.format_mark import as_arguments, needs_format_2, without_mark
from tarry._codec.nodes import MAX_BYTES, MAX_DEPTH
from tarry._codec.signature import Signature
from tarry._codec.untyped import Extension
from tarry._codec.values import ValueCodec

__all__ = [
    "FILE_KEY",
    "MAX_BYTES",
    "MAX_DEPTH",
    "Codec",
    "Extension",
    "MissingReference",
    "Signature",
    "ValueCodec",
    "as_arguments",
    "encode_by_value",
    "file_ids",
    "needs_format_2",
    "without_mark",
]

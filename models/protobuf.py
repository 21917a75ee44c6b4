"""The wire format of Protocol Buffers, as far as it takes to read and edit an ONNX file.

Importing `onnx` would double the time to a first label, and protobuf copies the weights twice.
"""

from collections.abc import Iterator
from typing import NamedTuple

_VARINT = 0
_LENGTH_DELIMITED = 2
_MAX_VARINT_BYTES = 10


class Field(NamedTuple):
    number: int
    body: memoryview
    """Empty for an integer."""
    encoded: memoryview
    """The whole field, with its tag."""


def iterate_fields(message: memoryview) -> Iterator[Field]:
    """Raises ValueError for a field that is neither an integer nor length-delimited."""
    while message:
        tag, remainder = _split_varint(message)
        value, remainder = _split_varint(remainder)
        number, wire_type = divmod(tag, 8)
        if not number or wire_type not in (_VARINT, _LENGTH_DELIMITED):
            raise ValueError("invalid tag")
        body_length = value if wire_type == _LENGTH_DELIMITED else 0
        if body_length > len(remainder):
            raise ValueError("truncated field")
        end = len(message) - len(remainder) + body_length
        yield Field(number, remainder[:body_length], message[:end])
        message = message[end:]


def list_strings(message: memoryview, number: int) -> list[bytes]:
    """The values of a string field, which may be repeated."""
    return [bytes(field.body) for field in iterate_fields(message) if field.number == number]


def encode_header(number: int, body_length: int) -> bytes:
    """What precedes the body of a length-delimited field."""
    return _encode_varint(8 * number + _LENGTH_DELIMITED) + _encode_varint(body_length)


def _split_varint(message: memoryview) -> tuple[int, memoryview]:
    value = 0
    for index, byte in enumerate(message[:_MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, message[index + 1 :]
    raise ValueError("invalid varint")


def _encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)

"""Protobuf's wire format, for finding a message's fields without reading what they hold."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

_VARINT, _COUNTED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


class Bytes(Protocol):
    def __getitem__(self, span: slice, /) -> bytes: ...


class Field(NamedTuple):
    number: int
    value: slice
    whole: slice  # with its tag and length


def fields(data: Bytes, message: slice) -> Iterator[Field]:
    """Raises ValueError if that span of the data is no message."""
    position = message.start
    while position < message.stop:
        head = data[position : position + 2 * _LONGEST_VARINT]
        tag, start = _varint_in(head, 0)
        if tag & 7 == _VARINT:
            stop = _varint_in(head, start)[1]
        elif tag & 7 == _COUNTED:
            length, start = _varint_in(head, start)
            stop = start + length
        else:
            stop = start + _FIXED_BYTES.get(tag & 7, message.stop)
        if position + stop > message.stop or tag >> 3 == 0:
            raise ValueError("not protobuf")
        yield Field(tag >> 3, slice(position + start, position + stop), slice(position, position + stop))
        position += stop


def encoded(number: int, value: int | bytes) -> bytes:
    """One field."""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    return _varint(number << 3 | _COUNTED) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _varint_in(head: bytes, start: int) -> tuple[int, int]:
    """With its end."""
    value = 0
    for place, byte in enumerate(head[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise ValueError("not protobuf")

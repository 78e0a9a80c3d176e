"""IR3 binaries begin with two of Mesa's structs, whose pointers are addresses in the process that compiled them."""

import ctypes
from collections.abc import Iterator
from typing import Any

from tinygrad.runtime.autogen import mesa


def without_host_pointers(binary: bytes) -> bytes:
    """Nothing can follow them on the target, and they would make each build's bytes differ."""
    cleaned, start = bytearray(binary), 0
    for struct in (mesa.struct_ir3_shader_variant, mesa.struct_ir3_const_state):
        for offset in _pointers(struct, start):
            cleaned[offset : offset + 8] = bytes(8)
        start += ctypes.sizeof(struct)
    return bytes(cleaned)


def _pointers(kind: Any, start: int) -> Iterator[int]:
    if issubclass(kind, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p):
        yield start
    for _, field_kind, offset, *_ in getattr(kind, "_real_fields_", ()):
        yield from _pointers(field_kind, start + offset)

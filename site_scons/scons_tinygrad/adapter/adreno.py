"""The two structs of Mesa's with which an IR3 binary begins."""

import ctypes
from collections.abc import Iterator
from typing import Any

from tinygrad.runtime.autogen import mesa

_REGISTERS_PER_THREAD = 96  # when a shader core runs 128 threads; each holds four words


def waves_of(binary: bytes) -> int:
    """Returns how many of the kernel's waves a shader core can hold at once."""
    return mesa.struct_ir3_shader_variant.from_buffer_copy(binary).info.max_waves


def most_threads(binary: bytes) -> int:
    """Returns the largest workgroup that tinygrad's runtime will launch, which the kernel's registers decide."""
    info = mesa.struct_ir3_shader_variant.from_buffer_copy(binary).info
    registers = info.max_reg + 1 + (info.max_half_reg + 2) // 2
    return min(1024, _REGISTERS_PER_THREAD // max(registers, 1) * 128)


def without_host_pointers(binary: bytes) -> bytes:
    """Zeroes the structs' pointers, which are of no use on the target and would make each build's bytes differ."""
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

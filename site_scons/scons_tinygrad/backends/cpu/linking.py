"""Turns clang's object files into code that runs at any page, and needs no loader."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...compiler.plan.memory import aligned
from ...errors import Error

_PROGRAM_BITS, _SYMBOLS, _RELOCATIONS, _IS_LOADED = 1, 2, 4, 2
_PAGE_BITS = 12
# ELF's numbers for relocations:
_RELATIVE_WORDS = (2, 4, 261)
_PAGE_DISTANCE, _BRANCHES = 275, (282, 283)
_IN_PAGE_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_bytes: int


def object_files(joined: bytes) -> Iterator[bytes]:
    """Each ends with the table of its sections."""
    while joined:
        end = _table_in(joined).stop
        yield joined[:end]
        joined = joined[end:]


def laid_out(objects: Iterable[bytes], start: int = 0) -> tuple[bytes, list[int]]:
    """For `start` bytes after a page's first. Also gives where each object's first function is, from that page."""
    code, entries = bytearray(), []
    for elf in objects:
        entries.append(aligned(start + len(code)))
        code += bytes(entries[-1] - start - len(code)) + _linked(elf, entries[-1])
    return bytes(code), entries


def _table_in(elf: bytes) -> range:
    start, entry_bytes, entries = struct.unpack_from("<40xQ10xHH", elf)
    return range(start, start + entry_bytes * entries, entry_bytes)


def _linked(elf: bytes, start: int) -> bytearray:
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", elf, place)) for place in _table_in(elf)]

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    code, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.kind == _PROGRAM_BITS and section.flags & _IS_LOADED:
            starts[number] = aligned(start + len(code), max(section.alignment, 1))
            code += bytes(starts[number] - start - len(code)) + content(section)
    (symbols,) = (section for section in sections if section.kind == _SYMBOLS)
    for section in (section for section in sections if section.kind == _RELOCATIONS and section.target in starts):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
            name, home, value = struct.unpack_from("<I2xHQ", elf, symbols.offset + symbol * symbols.entry_bytes)
            if home not in starts:
                needed = content(sections[symbols.link])[name:].partition(b"\0")[0].decode()
                raise Error(f"clang has a kernel use {needed!r}, which it cannot have. Unset TINYGRAD_CC.")
            place = starts[section.target] + offset
            (word,) = struct.unpack_from("<I", code, place - start)
            struct.pack_into("<I", code, place - start, _patched(word, kind, place, starts[home] + value + addend))
    return code


def _patched(word: int, kind: int, place: int, target: int) -> int:
    if kind in _RELATIVE_WORDS:
        return (target - place) % (1 << 32)
    if kind in _BRANCHES:
        return word | (target - place) // 4 % (1 << 26)
    if kind in _IN_PAGE_SHIFTS:
        return word | target % (1 << _PAGE_BITS) >> _IN_PAGE_SHIFTS[kind] << 10
    if kind == _PAGE_DISTANCE:
        high, low = divmod(((target >> _PAGE_BITS) - (place >> _PAGE_BITS)) % (1 << 21), 4)
        return word | low << 29 | high << 5
    raise Error(f"clang gives a kernel a relocation of type {kind}, which we cannot link. Unset TINYGRAD_CC.")

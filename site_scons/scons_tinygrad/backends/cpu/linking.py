"""Turns clang's object files into code that runs at any page, and needs no loader."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...compiler.plan.memory import aligned
from ...errors import Error
from ...program.description import words
from ...program.file import RuntimeCode

_PROGRAM_BITS, _SYMBOLS, _RELOCATIONS, _ZEROS = 1, 2, 4, 8  # kinds of section
_IS_LOADED, _IS_GLOBAL, _UNDEFINED = 2, 0x10, 0
_PAGE_BITS, _LARGEST_PAGE = 12, 1 << 16
# Each jumps to the address that is written in the eight bytes after it.
_JUMPS = {"x86_64": bytes.fromhex("ff25 02000000 cccc"), "arm64": bytes.fromhex("50000058 00021fd6")}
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


class _Symbol(NamedTuple):
    name: str
    is_global: bool
    section: int
    value: int


def object_files(joined: bytes) -> Iterator[bytes]:
    """Each ends with the table of its sections."""
    while joined:
        end = _table_in(joined).stop
        yield joined[:end]
        joined = joined[end:]


def kernel_code(objects: Sequence[bytes]) -> bytes:
    """Returns kernels as runtime/c/cpu.c reads them from a page's start: the distance to each, and then their code."""
    start = 8 * len(objects)
    code, entries = laid_out(objects, start)
    return words(*entries) + code


def laid_out(objects: Iterable[bytes], start: int = 0) -> tuple[bytes, list[int]]:
    """Returns code for `start` bytes into a page, and the distance from that page to each object's first function."""
    code, entries = bytearray(), []
    for elf in objects:
        entries.append(aligned(start + len(code)))
        code += bytes(entries[-1] - start - len(code)) + _Object(elf, entries[-1]).relocated({})
    return bytes(code), entries


def runtime_code(elf: bytes, machine: str) -> RuntimeCode:
    """Unlike a kernel, the runtime calls the C library, and has variables, which get pages of their own."""
    linked, jumps = _Object(elf, 0), {}
    for symbol in (symbol for symbol in linked.symbols if symbol.name and symbol.section == _UNDEFINED):
        jumps[symbol.name] = linked.append(_JUMPS[machine] + bytes(8), 8)
    start = end = aligned(len(linked.code), _LARGEST_PAGE)
    for number, section in enumerate(linked.sections):
        if section.kind == _ZEROS:
            linked.starts[number] = aligned(end, max(section.alignment, 1))
            end = linked.starts[number] + section.size
    defined = (symbol for symbol in linked.symbols if symbol.is_global and symbol.section in linked.starts)
    exports = {symbol.name: linked.starts[symbol.section] + symbol.value for symbol in defined}
    imports = {name: place + len(_JUMPS[machine]) for name, place in jumps.items()}
    return RuntimeCode(bytes(linked.relocated(jumps)), (start, end), exports, imports)


def _table_in(elf: bytes) -> range:
    start, entry_bytes, entries = struct.unpack_from("<40xQ10xHH", elf)
    return range(start, start + entry_bytes * entries, entry_bytes)


class _Object:
    """An ELF object file, whose loaded sections are placed one after another from `start`."""

    def __init__(self, elf: bytes, start: int) -> None:
        self._elf, self._start, self.code = elf, start, bytearray()
        self.sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", elf, place)) for place in _table_in(elf)]
        self.starts = {
            number: self.append(self._content(section), max(section.alignment, 1))
            for number, section in enumerate(self.sections)
            if section.kind == _PROGRAM_BITS and section.flags & _IS_LOADED
        }
        (table,) = (section for section in self.sections if section.kind == _SYMBOLS)
        names = self._content(self.sections[table.link])
        self.symbols = [
            _Symbol(names[name : names.index(0, name)].decode(), bool(facts & _IS_GLOBAL), section, value)
            for name, facts, section, value in struct.iter_unpack("<IBxHQ8x", self._content(table))
        ]

    def _content(self, section: _Section) -> bytes:
        return self._elf[section.offset : section.offset + section.size]

    def append(self, data: bytes, alignment: int) -> int:
        place = aligned(self._start + len(self.code), alignment)
        self.code += bytes(place - self._start - len(self.code)) + data
        return place

    def relocated(self, outside: Mapping[str, int]) -> bytearray:
        """`outside` has the places of the symbols that the object does not define."""
        for section in self.sections:
            if section.kind != _RELOCATIONS or section.target not in self.starts:
                continue
            for offset, kind, number, addend in struct.iter_unpack("<QIIq", self._content(section)):
                name, _, home, value = self.symbols[number]
                if home not in self.starts and name not in outside:
                    raise Error(f"clang has a kernel use {name!r}, which it cannot have. Unset TINYGRAD_CC.")
                target = self.starts[home] + value if home in self.starts else outside[name]
                place = self.starts[section.target] + offset
                (word,) = struct.unpack_from("<I", self.code, place - self._start)
                struct.pack_into("<I", self.code, place - self._start, _patched(word, kind, place, target + addend))
        return self.code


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

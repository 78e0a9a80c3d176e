"""Writes a library's weights as a file of their own, which runtime/c/weights_file.c maps.

The header has four little-endian words: the format's name, its version, the count of the weights' bytes, and their
checksum. Zeros fill the rest of its page. The weights follow, with zeros after them, into which a kernel's widest load
may reach. The library holds the same count and checksum, and so knows its own file from any other.
"""

import hashlib
import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..formats.manifest import Piece
from ..program import Program, Role
from .progress import reported_weights

MAGIC, FORMAT = b"STGWGHT\0", 1
_HEADER_BYTES, _SPARE_BYTES = 4096, 64
_BLOCK_WORDS = 1 << 14  # which stay in the processor's cache between numpy's passes over them
# The constants of SplitMix64, whose mixing function this is.
_STEP, _ROUNDS, _LAST_SHIFT = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)), 31


def write(path: Path, program: Program) -> tuple[Piece, int]:
    """Returns the file as the manifest lists it, and the checksum."""
    checksum, digest = _checksum_of(reported_weights(program, "summing")), hashlib.sha256()
    header = MAGIC + np.array([FORMAT, program.bytes_of(Role.CONSTANT), checksum], "<u8").tobytes()
    start, end = memoryview(header.ljust(_HEADER_BYTES, b"\0")), memoryview(bytes(_SPARE_BYTES))
    with path.open("wb") as file:
        for run in itertools.chain([start], reported_weights(program), [end]):
            file.write(run)
            digest.update(run)
        return Piece(path.name, file.tell(), digest.hexdigest()), checksum


def _checksum_of(runs: Iterable[memoryview]) -> int:
    """Sums the words, each mixed with its place. A program works that out as fast as it reads them, unlike SHA-256."""
    steps, total, count = np.arange(1, _BLOCK_WORDS + 1, dtype=np.uint64) * np.uint64(_STEP), 0, 0
    for words in (np.frombuffer(run, "<u8") for run in runs):
        for block in (words[first : first + _BLOCK_WORDS] for first in range(0, len(words), _BLOCK_WORDS)):
            mixed = block + steps[: len(block)] + np.uint64(count * _STEP % 2**64)
            for shift, factor in _ROUNDS:
                mixed ^= mixed >> np.uint64(shift)
                mixed *= np.uint64(factor)
            total, count = total + int((mixed ^ mixed >> np.uint64(_LAST_SHIFT)).sum()), count + len(block)
    return total % 2**64

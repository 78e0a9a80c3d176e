"""Matrices of weights that are stored as codes, with a scale for each block, and the primitives that read them.

To a graph they are no constants, because folding would widen them. Their primitives hold them instead.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from . import small_floats
from .dtypes import FLOAT, FLOATS_OF_8_BITS, INT32, UINT8
from .graph import Primitive, Shape, Value, constant
from .scalars import A

INT4, UINT4 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)
_SMALLEST_BLOCK = 4  # below this, the scales would outweigh what the codes save


@dataclass(frozen=True)
class Encoding:
    """A weight is (code - zero point) * scale. Each `block` of neighbours along the depth shares those two."""

    code: np.dtype  # uint4, uint8 or a float of 8 bits
    block: int
    zero: int = 0  # of every block, if the matrix lists no zero points

    @property
    def per_byte(self) -> int:
        """Returns how many codes a byte holds. The first is in its low bits, and no byte straddles two blocks."""
        return 2 if self.code == UINT4 else 1

    def decoded(self, byte: A, shift: A | int, scale: A, zero: A | None = None) -> A:
        """Returns the weight whose code starts `shift` bits into a byte. The scale and zero point are float32."""
        if self.code in FLOATS_OF_8_BITS:
            return small_floats.widened(byte, self.code) * scale
        code = byte.convert(INT32) >> shift & 15 if self.code == UINT4 else byte.convert(INT32)
        return (code.convert(FLOAT) - (self.zero if zero is None else zero)) * scale


@dataclass(frozen=True, eq=False)
class EncodedMatrix:
    """Holds lines of `depth` weights, each filled up to whole blocks. A line is a product's column or a table's row."""

    encoding: Encoding
    depth: int
    codes: np.ndarray = field(repr=False)  # bytes, of shape (line, byte)
    settings: tuple[np.ndarray, ...] = field(repr=False)  # the scales, and any zero points, of shape (line, block)

    @staticmethod
    def of(
        encoding: Encoding, depth: int, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None
    ) -> EncodedMatrix:
        """Gives equal weights one form, whichever operator they came from, so that they are stored once."""
        if zeros is not None and zeros.dtype == UINT8 and (zeros == zeros.flat[0]).all():
            encoding, zeros = replace(encoding, zero=int(zeros.flat[0])), None
        return EncodedMatrix(encoding, depth, codes, (scales,) if zeros is None else (scales, zeros))

    @property
    def lines(self) -> int:
        return len(self.codes)

    @property
    def blocks(self) -> int:
        return self.settings[0].shape[1]

    def stretch(self, start: int, stop: int) -> EncodedMatrix:
        """Returns a part of the depth, which starts where a block does, or else lies within the only block."""
        block, per_byte, stop = self.encoding.block, self.encoding.per_byte, min(stop, self.depth)
        if self.blocks == 1:
            codes = self.codes[:, start // per_byte : -(-stop // per_byte)]
            encoding = replace(self.encoding, block=codes.shape[1] * per_byte)
            return EncodedMatrix(encoding, stop - start, codes, self.settings)
        first, last = start // block, -(-stop // block)
        codes = self.codes[:, first * block // per_byte : last * block // per_byte]
        return EncodedMatrix(self.encoding, stop - start, codes, tuple(own[:, first:last] for own in self.settings))

    def widened(self, lines: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Returns lines as float32."""
        encoding, codes = self.encoding, self.codes[lines]
        levels = (split_bytes(codes) if encoding.code == UINT4 else codes.view(encoding.code)).astype(FLOAT)
        scales, *zeros = (own[lines].astype(FLOAT)[..., None] for own in self.settings)
        with np.errstate(all="ignore"):
            weights = (levels.reshape(len(codes), self.blocks, -1) - (zeros[0] if zeros else encoding.zero)) * scales
        return weights.reshape(len(codes), -1)[:, : self.depth]


def split_bytes(packed: np.ndarray) -> np.ndarray:
    """Returns each byte's low four bits and then its high four, along the last axis."""
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Blocks:
    """Holds a quantised matrix as ONNX gives it, before it is known which of its axes a product sums over."""

    levels: np.ndarray = field(repr=False)
    scales: np.ndarray = field(repr=False)
    zeros: np.ndarray = field(repr=False)  # of the levels' type and the scales' shape
    block: tuple[int, int]

    def widened(self) -> np.ndarray:
        places = np.ix_(*(np.arange(size) // block for size, block in zip(self.levels.shape, self.block)))
        with np.errstate(all="ignore"):
            return (self.levels.astype(FLOAT) - self.zeros.astype(FLOAT)[places]) * self.scales.astype(FLOAT)[places]

    def encoded(self, depth_axis: int) -> EncodedMatrix | None:
        """Returns None if the blocks do not run along that axis."""
        levels, scales, zeros = (np.moveaxis(own, depth_axis, 1) for own in (self.levels, self.scales, self.zeros))
        (lines, depth), blocks = levels.shape, scales.shape[1]
        block = self.block[depth_axis] if blocks > 1 else depth + depth % 2
        if blocks > 1 and block < _SMALLEST_BLOCK:
            return None
        of_each_line = np.arange(lines) // self.block[1 - depth_axis]
        is_float = levels.dtype in FLOATS_OF_8_BITS
        code = levels.dtype if is_float else UINT4 if levels.dtype in (INT4, UINT4) and block % 2 == 0 else UINT8
        codes = np.pad(_unsigned(levels), ((0, 0), (0, blocks * block - depth)))
        codes = codes[:, 0::2] | codes[:, 1::2] << 4 if code == UINT4 else codes
        own_zeros = None if is_float else _unsigned(zeros)[of_each_line]
        return EncodedMatrix.of(Encoding(code, block), depth, codes, scales[of_each_line], own_zeros)


def _unsigned(levels: np.ndarray) -> np.ndarray:
    """Shifts signed levels so that the lowest is 0. Their zero points move alike."""
    if levels.dtype in FLOATS_OF_8_BITS:
        return small_floats.as_stored(levels)
    return levels.astype(np.int8).view(UINT8) - np.uint8(ml_dtypes.iinfo(levels.dtype).min % 256)


class _WholeMatrix(Primitive):
    folds = False

    def value(self) -> Value:
        """Passes take every node to have an operand, so it gets one that it does not read."""
        return self(constant(False))


@dataclass(frozen=True)
class Dequantized(_WholeMatrix):
    """Stands for a quantised matrix until the pass `keep_encoded` has seen what reads it."""

    blocks: Blocks

    def result(self, _: Value) -> tuple[Shape, np.dtype]:
        return self.blocks.levels.shape, FLOAT

    def evaluate(self, _: np.ndarray) -> np.ndarray:
        return self.blocks.widened()


@dataclass(frozen=True)
class Decoded(_WholeMatrix):
    """Unpacks a whole matrix in each call, for a product that cannot do so itself."""

    matrix: EncodedMatrix

    def result(self, _: Value) -> tuple[Shape, np.dtype]:
        return (self.matrix.lines, self.matrix.depth), FLOAT

    def evaluate(self, _: np.ndarray) -> np.ndarray:
        return self.matrix.widened()


@dataclass(frozen=True)
class EncodedMatMul(Primitive):
    """Multiplies each row of its operand by each line of the matrix."""

    matrix: EncodedMatrix
    widens: bool = False  # its operand is halves and its result float32

    def result(self, rows: Value) -> tuple[Shape, np.dtype]:
        if rows.rank < 2 or rows.shape[-1] != self.matrix.depth:
            raise ValueError("its depths differ")
        return (*rows.shape[:-1], self.matrix.lines), FLOAT if self.widens else rows.dtype

    def evaluate(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return (rows.astype(FLOAT) @ self.matrix.widened().T).astype(FLOAT if self.widens else rows.dtype)


@dataclass(frozen=True)
class EncodedTake(Primitive):
    """Returns the lines that a list of indices names. One out of range names the nearer end."""

    matrix: EncodedMatrix

    def result(self, indices: Value) -> tuple[Shape, np.dtype]:
        return (indices.size, self.matrix.depth), FLOAT

    def evaluate(self, indices: np.ndarray) -> np.ndarray:
        return self.matrix.widened(indices.clip(0, self.matrix.lines - 1))

"""How an encoded matrix lies in an artifact: in panels of adjacent lines, each ordered by depth and then by line."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..ir import small_floats
from ..ir.dtypes import FLOAT, HALF, INT32, UINT8
from ..ir.encoded import EncodedMatrix
from ..ir.expression import Operand
from .calls import ceiling
from .formula import Formula
from .views import View

_WIDEST_LOAD = 16  # lines


@dataclass(frozen=True)
class Panels:
    """The last panel overlaps the one before it. The only panel may be wider than the matrix, and ends in zeros."""

    matrix: EncodedMatrix
    width: int
    reads_half: bool = True

    @staticmethod
    def only_one(matrix: EncodedMatrix, *, reads_half: bool = True) -> "Panels":
        return Panels(matrix, ceiling(matrix.lines, _WIDEST_LOAD) * _WIDEST_LOAD, reads_half)

    @property
    def count(self) -> int:
        return ceiling(self.matrix.lines, self.width)

    @property
    def last_start(self) -> int:
        return max(self.matrix.lines - self.width, 0)

    @property
    def setting_types(self) -> list[np.dtype]:
        """Returns the types of the scales and any zero points, as `small_floats.widened` takes them."""
        return [FLOAT if own.dtype == HALF and not self.reads_half else own.dtype for own in self.matrix.settings]

    def arrays(self) -> list[np.ndarray]:
        """Returns the codes, the scales and any zero points, each of shape (panel, place along the depth, line)."""
        settings = (own.astype(dtype, copy=False) for own, dtype in zip(self.matrix.settings, self.setting_types))
        return [self._packed(small_floats.as_stored(own)) for own in (self.matrix.codes, *settings)]

    def code_places(self) -> tuple[int, np.ndarray, np.ndarray]:
        """Returns how far apart a panel's lines are and, for each depth, a code's element and its first bit in that."""
        depths, per_byte = np.arange(self.matrix.depth), self.matrix.encoding.per_byte
        return 1, depths // per_byte * self.width, depths % per_byte * 4

    def _packed(self, lines: np.ndarray) -> np.ndarray:
        packed = np.zeros((self.count, lines.shape[1], self.width), lines.dtype)
        for number, panel in enumerate(packed):
            start = min(number * self.width, self.last_start)
            panel[:, : len(lines)] = lines[start : start + self.width].T
        return packed

    def formula(self, dtype: np.dtype) -> Formula:
        """Decodes the only panel. Its views have the shape (line, block, byte of the block, code of the byte)."""
        encoding, (codes, *settings) = self.matrix.encoding, (View.of(own[0]).permute((1, 0)) for own in self.arrays())
        shape = self.width, self.matrix.blocks, encoding.block // encoding.per_byte, encoding.per_byte
        views = [codes.regroup((*shape[:3], 1)), *(view.regroup((*shape[:2], 1, 1)) for view in settings)]
        given = [
            small_floats.widened(Operand(view.dtype, place), own)
            for place, (view, own) in enumerate(zip(views[1:], self.setting_types), start=1)
        ]
        weight = encoding.decoded(Operand(UINT8, 0), Operand(INT32, len(views)), *given)
        views.append(View.of(np.array([0, 4][: encoding.per_byte], INT32)))
        return Formula(weight.convert(dtype), tuple(view.broadcast(shape) for view in views)).pruned()


def unpacked_whole(panels: Panels, write: Callable[[View, Formula], None]) -> View:
    """Has a kernel decode the only panel, and returns the matrix as a view of shape (line, depth)."""
    formula, matrix = panels.formula(FLOAT), panels.matrix
    target = View.new(formula.operands[0].shape, FLOAT, (1, 2, 3, 0))
    write(target, formula)
    padded = target.regroup((panels.width, target.size // panels.width))
    return padded.narrow(0, 0, matrix.lines).narrow(1, 0, matrix.depth)

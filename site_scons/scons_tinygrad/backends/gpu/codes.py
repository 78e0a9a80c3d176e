"""How quantised weights lie for NVIDIA's tensor cores, so that a lane unpacks a whole fragment from one load."""

from dataclasses import dataclass

import numpy as np

from ...compiler.ir.dtypes import FLOAT, HALF, UINT8
from ...compiler.ir.encoded import UINT4, EncodedMatrix
from ...compiler.ir.expression import Operand
from ...compiler.plan.formula import Formula
from ...compiler.plan.panels import Panels
from ...compiler.plan.views import View
from .fragments import FRAGMENT, MMA
from .matrices import Codes, Matrix

_IN_A_STEP = MMA.step_depth // FRAGMENT
# Where each of a fragment's codes lies, counted in codes. Two neighbours are 16 bits apart, as two halves are.
_PLACES = {4: np.array([0, 4, 1, 5, 2, 6, 3, 7]), 8: np.array([0, 2, 1, 3, 4, 6, 5, 7])}


@dataclass(frozen=True)
class FragmentPanels(Panels):
    """Orders codes as (panel of eight lines, step, line, fragment), and scales and zero points as `Panels` does."""

    @staticmethod
    def suit(matrix: EncodedMatrix) -> bool:
        """Returns whether a fragment has one scale, which a half holds in full, and a whole zero point."""
        scales, *zeros = matrix.settings
        if matrix.encoding.code not in (UINT4, UINT8) or scales.dtype not in (HALF, FLOAT):
            return False
        sizes = np.abs(scales[scales != 0])
        fit = (sizes < np.finfo(HALF).max).all() and (scales.dtype == HALF or (sizes >= np.finfo(HALF).tiny).all())
        return bool(fit) and matrix.encoding.block % FRAGMENT == 0 and all(own.dtype == UINT8 for own in zeros)

    @staticmethod
    def for_matrix(matrix: EncodedMatrix) -> Panels:
        return FragmentPanels(matrix, MMA.groups) if FragmentPanels.suit(matrix) else Panels.only_one(matrix)

    @property
    def last_start(self) -> int:
        return (self.count - 1) * self.width

    @property
    def _bits(self) -> int:
        return 8 // self.matrix.encoding.per_byte

    def arrays(self) -> list[np.ndarray]:
        codes, bits = self.matrix.codes, self._bits  # a fragment has as many bytes as a code has bits
        codes = np.pad(codes, ((0, -len(codes) % self.width), (0, -codes.shape[1] % (_IN_A_STEP * bits))))
        given = np.ascontiguousarray(codes).view(f"<u{bits}")
        words = np.zeros_like(given)
        for number, place in enumerate(_PLACES[bits].tolist()):
            words |= (given >> number * bits & (1 << bits) - 1) << place * bits
        words = words.reshape(self.count, self.width, -1, _IN_A_STEP).transpose(0, 2, 1, 3)
        return [np.ascontiguousarray(words), *map(self._settings, self.matrix.settings)]

    def _settings(self, lines: np.ndarray) -> np.ndarray:
        padded = np.pad(lines, ((0, -len(lines) % self.width), (0, 0)))
        return np.ascontiguousarray(padded.reshape(self.count, self.width, -1).transpose(0, 2, 1))

    def code_places(self) -> tuple[int, np.ndarray, np.ndarray]:
        steps, fragments = np.divmod(np.arange(self.matrix.depth) // FRAGMENT, _IN_A_STEP)
        shifts = np.resize(_PLACES[self._bits] * self._bits, self.matrix.depth)
        return _IN_A_STEP, steps * self.width * _IN_A_STEP + fragments, shifts

    def as_matrix(self) -> Matrix:
        encoding, (codes, *settings) = self.matrix.encoding, self.arrays()
        # The scales come first, since the matrix is as deep as its first view.
        shape = self.count, self.width, self.matrix.blocks, encoding.block
        views = [View.of(own).permute((0, 2, 1)).with_axis(3).broadcast(shape).with_axis(4) for own in settings]
        words = View.of(codes).permute((0, 2, 1, 3)).with_axis(4)
        views.insert(1, words.broadcast((*words.shape[:4], FRAGMENT)))
        return Matrix(Formula(Operand(HALF, 0), tuple(views)), (0, 2, 3), codes=Codes(self._bits, encoding.zero))

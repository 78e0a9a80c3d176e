"""The constant right operand of a matrix product, and the encodings in which kernels read it."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from ...compiler.ir import small_floats
from ...compiler.ir.dtypes import SMALL_FLOATS
from ...compiler.ir.expression import Operand
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .fragments import FLOAT_UNITS, ON_TENSOR_CORES, FragmentLayout, layout_for
from .gpu import Gpu
from .matrices import Matrix


class InFragments(NamedTuple):
    """Orders weights as warps load them: (stack, tile, step, a lane's column, its fragment, group, member, element)."""

    n: int  # of the tile
    layout: FragmentLayout

    def encode(self, matrices: np.ndarray) -> np.ndarray:
        layout, padded = self.layout, _padded(matrices, 8 * self.n, self.layout.step_depth)
        columns = layout.groups, self.n // layout.fragments
        steps, members = padded.shape[2] // layout.step_depth, layout.packed_count // layout.groups
        depth = steps, members, layout.fragments, layout.elements
        return padded.reshape(len(padded), -1, *columns, *depth).transpose(0, 1, 4, 3, 6, 2, 5, 7)


class DepthMajor(NamedTuple):
    """Orders weights as (stack, depth, column), with rows that are padded to whole loads."""

    load_width: int

    def encode(self, matrices: np.ndarray) -> np.ndarray:
        return _padded(matrices, self.load_width, 1).transpose(0, 2, 1)


class Weights(NamedTuple):
    array: np.ndarray  # (stack, columns, depth...)
    dtype: np.dtype  # in which they are multiplied. The array's may be narrower
    store: Callable[[Hashable, Callable[[], np.ndarray]], View]  # keeps one copy for each key
    panel_width: int | None  # the tile's n on AMD's GPUs, if other products share them

    @property
    def are_packed(self) -> bool:
        """Returns whether tensor cores take them as they are stored."""
        return self.array.dtype == self.dtype and self.dtype in ON_TENSOR_CORES

    def in_panels(self) -> View:
        """Returns them as all of NVIDIA's tiles read them."""
        return self.encoded(InFragments(1, layout_for(self.dtype)))

    def encoded(self, encoding: InFragments | DepthMajor) -> View:
        stored = small_floats.as_stored(self.array)
        return self.store(encoding, lambda: encoding.encode(stored.reshape(*stored.shape[:2], -1)))


def as_matrix(source: Matrix | Weights, gpu: Gpu) -> Matrix:
    if isinstance(source, Matrix):
        return source
    dtype = source.dtype
    if source.are_packed and gpu.unit_for(dtype) is not FLOAT_UNITS:
        packed, layout = source.in_panels(), layout_for(dtype)
        view = packed.regroup((*packed.shape[:3], layout.groups, layout.step_depth)).permute((0, 1, 3, 2, 4))
        return Matrix(Formula.reading(view, dtype), (1, 2, 2))
    view = source.encoded(DepthMajor(gpu.unit_for(dtype).load_width)).permute((0, 2, 1))
    if source.array.dtype not in SMALL_FLOATS:
        return Matrix(Formula.reading(view, dtype), (1, 1, 1))
    widened = small_floats.widened(Operand(view.dtype, 0), source.array.dtype).convert(dtype)
    return Matrix(Formula(widened, (view,)), (1, 1, 1))


def _padded(matrices: np.ndarray, columns: int, depth: int) -> np.ndarray:
    """Pads (stack, columns, depth) with zeros, to multiples of these sizes."""
    return np.pad(matrices, ((0, 0), (0, -matrices.shape[1] % columns), (0, -matrices.shape[2] % depth)))

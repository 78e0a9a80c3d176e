"""How a warp multiplies matrices: which lane holds which elements, and what that costs for each type of operand."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...compiler.codegen.expr import Expr
from ...compiler.ir.dtypes import BFLOAT, FLOAT, HALF, INT8, INT32, UINT8
from .kernel import LANE

FRAGMENT = 8  # halves. It holds twice as many bytes
ON_TENSOR_CORES = (HALF, BFLOAT, INT8, UINT8)  # the types of a left operand. AMD's get only halves


class FragmentLayout(NamedTuple):
    """Maps each warp lane to the matrix elements that it holds in one MMA instruction.

    The lanes form `groups`. Group g holds row g of the left operand and every `groups`-th row after it, and the g-th
    run of adjacent columns of the right operand. The members of a group divide those rows' sums among themselves, in
    runs of adjacent columns. Of each of its rows and columns, a lane holds `fragments`, in order along the depth.
    """

    groups: int
    fragments: int
    step_depth: int
    group: Expr
    member: Expr
    first_depth: Expr | int  # of the lane's elements, within a step
    packed_index: Expr  # of the lane's fragment among packed weights, which are ordered by group and then by depth
    sum_at: Callable[[Expr, Expr, Expr, int], Expr]  # given the sums, a row and a column of the lane's, and a tile's n
    elements: int = FRAGMENT  # in a fragment

    @property
    def is_nvidias(self) -> bool:
        return self.groups == MMA.groups

    @property
    def packed_count(self) -> int:
        """Returns how many values `packed_index` takes."""
        return self.groups * self.step_depth // (self.elements * self.fragments)

    def line_and_depth(self, fragment: Expr, first_depth: Expr) -> tuple[Expr, Expr]:
        """Returns which of a lane's rows or columns one of its fragments is in, and the depth at which it starts."""
        if self.fragments == 1:
            return fragment, first_depth
        return fragment // self.fragments, first_depth + fragment % self.fragments * self.elements


MMA = FragmentLayout(
    groups=8,
    fragments=1,
    step_depth=32,
    group=LANE // 4,
    member=LANE % 4,
    first_depth=8 * (LANE % 4),
    packed_index=LANE,
    sum_at=lambda sums, row, column, n: sums[row // 2][column % n][row % 2 * 2 + column // n],
)
MMA_OF_BYTES = MMA._replace(step_depth=64, first_depth=16 * (LANE % 4), elements=16)
WMMA_OF_GFX12 = FragmentLayout(
    groups=16,
    fragments=2,
    step_depth=32,
    group=LANE % 16,
    member=LANE // 16,
    first_depth=16 * (LANE // 16),
    packed_index=LANE % 16 * 2 + LANE // 16,
    sum_at=lambda sums, row, column, n: sums[row][column % (n // 2) * 2 + column // (2 * n)][column // (n // 2) % 4],
)
# Both halves of the warp must hold the same operands. A half gets the sums for the columns of every other lane, so the
# even lanes form the first eight groups.
_GROUP_OF_GFX11 = LANE % 2 * 8 + LANE % 16 // 2
WMMA_OF_GFX11 = WMMA_OF_GFX12._replace(
    step_depth=16, group=_GROUP_OF_GFX11, first_depth=0, packed_index=_GROUP_OF_GFX11
)


class MatrixUnit(NamedTuple):
    """Describes the hardware that multiplies operands of one type, for the kernel's writer and the cost model."""

    dtype: np.dtype
    layout: FragmentLayout
    step_depth: int  # how much of the reduction axis a warp covers in one step
    load_width: int  # how many elements of a row a lane loads at once
    right_registers: int  # that a lane needs in a step, for each 8 columns
    instructions: int  # for one step of 16 rows and 8 columns
    conversion_cost: int  # for each element that a formula computes
    most_n: int  # of a tile
    suffix: str  # of the kernel's name

    @property
    def sum_type(self) -> np.dtype:
        return INT32 if self.dtype.itemsize == 1 else FLOAT


def layout_for(dtype: np.dtype) -> FragmentLayout:
    """Returns that of NVIDIA's tensor cores."""
    return MMA_OF_BYTES if dtype.itemsize == 1 else MMA


def tensor_cores(layout: FragmentLayout, dtype: np.dtype) -> MatrixUnit:
    return MatrixUnit(
        dtype,
        layout,
        layout.step_depth,
        layout.elements,
        right_registers=4,
        instructions=4,
        conversion_cost=1,
        most_n=8,
        suffix={HALF: "", BFLOAT: "_bf16"}.get(dtype, "_int8"),
    )


# On any GPU, a lane has the sums that it would have on NVIDIA's tensor cores.
FLOAT_UNITS = MatrixUnit(
    FLOAT, MMA, step_depth=4, load_width=4, right_registers=8, instructions=16, conversion_cost=0, most_n=4, suffix="32"
)

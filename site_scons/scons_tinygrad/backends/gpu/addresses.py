"""Where the elements that a thread handles together lie in a view."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...compiler.codegen.expr import (
    Expr,
    Name,
    minimum,
    offset_terms,
)
from ...compiler.plan.views import View, merged

WIDEST_ACCESS = 16  # bytes
MOST_LANES = 8
VECTOR_LANE = Name("lane")  # counts the elements of one thread's vector. LANE is the thread's place in its warp


class Run(NamedTuple):
    """Locates the `lanes` consecutive elements that a thread handles as one vector.

    A view's axes fall into groups, each with one flat index. The vector's lanes count on from one of those indices.
    """

    indices: tuple[Expr | int, ...]
    axes: tuple[int, ...]  # how many each group has
    lanes: int = 1
    along: int = -1  # the group that the lanes count along, whose index is a multiple of `lanes`

    def groups(self, view: View) -> Iterator[tuple[Expr | int, Sequence[int], Sequence[int]]]:
        first = 0
        for index, count in zip(self.indices, self.axes, strict=True):
            yield index, view.shape[first : first + count], view.strides[first : first + count]
            first += count

    def length(self, view: View) -> int:
        """Returns the size of the group that the lanes count along."""
        return math.prod(list(self.groups(view))[self.along][1])

    def step(self, view: View) -> int | None:
        """Returns the stride from one lane's element to the next, or None if that varies."""
        _, shape, strides = list(self.groups(view))[self.along]
        size, stride = (merged(shape, strides) or [(1, 0)])[-1]
        is_even = size % self.lanes == 0 and all(self.step(pick.indices) == 0 for pick in view.picks)
        return stride if is_even else None

    def is_one_access(self, view: View) -> bool:
        """Returns whether the lanes' elements are always contiguous and aligned."""
        if self.lanes == 1 or self.step(view) != 1:
            return False
        runs = [merged(shape, strides) for _, shape, strides in self.groups(view)]
        runs[self.along].pop()
        jumps = [view.offset, *(stride for group in runs for _, stride in group), *(pick.stride for pick in view.picks)]
        return all(jump % min(self.lanes, WIDEST_ACCESS // view.dtype.itemsize) == 0 for jump in jumps)

    def strided_terms(self, view: View) -> list[Expr]:
        """Returns the terms that add up to the first lane's offset, apart from those of the view's picks."""
        return [term for group in self.groups(view) for term in offset_terms(*group, "int")]

    def of_each_lane(self, view: View) -> "Run":
        """Returns the run of the one element at VECTOR_LANE. A lane past the end gets the last element."""
        indices, length = list(self.indices), self.length(view)
        moved = indices[self.along] + VECTOR_LANE
        indices[self.along] = minimum(moved, length - 1) if length % self.lanes else moved
        return Run(tuple(indices), self.axes)


def at(*indices: Expr | int) -> Run:
    """Locates one element by an index for each axis."""
    return Run(indices, (1,) * len(indices))


def lanes_within(count: int, most: int = MOST_LANES) -> int:
    """Returns the widest vector, up to `most` lanes, that divides a count."""
    return math.gcd(count, most)

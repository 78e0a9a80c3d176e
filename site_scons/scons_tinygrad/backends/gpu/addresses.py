"""Where the elements that a thread handles together lie in a view."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...compiler.plan.views import View, merged, offset_of

WIDEST_ACCESS = 16  # bytes
MOST_LANES = 8


@dataclass(frozen=True)
class Run:
    """A view's axes fall into groups, each with a flat index in C. The lanes count on from one of those."""

    indices: tuple[str, ...]
    axes: tuple[int, ...]  # how many each group has
    lanes: int = 1
    along: int = -1  # the group, whose index is a multiple of `lanes`

    def groups(self, view: View) -> Iterator[tuple[str, Sequence[int], Sequence[int]]]:
        first = 0
        for index, count in zip(self.indices, self.axes, strict=True):
            yield index, view.shape[first : first + count], view.strides[first : first + count]
            first += count

    def length(self, view: View) -> int:
        """Of the group that the lanes count along."""
        return math.prod(list(self.groups(view))[self.along][1])

    def step(self, view: View) -> int | None:
        """From one lane's element to the next. None if that varies."""
        _, shape, strides = list(self.groups(view))[self.along]
        size, stride = (merged(shape, strides) or [(1, 0)])[-1]
        is_even = size % self.lanes == 0 and all(self.step(pick.indices) == 0 for pick in view.picks)
        return stride if is_even else None

    def is_one_access(self, view: View) -> bool:
        """Whether the lanes' elements are always side by side, and aligned."""
        if self.lanes == 1 or self.step(view) != 1:
            return False
        runs = [merged(shape, strides) for _, shape, strides in self.groups(view)]
        runs[self.along].pop()
        jumps = [view.offset, *(stride for group in runs for _, stride in group), *(pick.stride for pick in view.picks)]
        return all(jump % min(self.lanes, WIDEST_ACCESS // view.dtype.itemsize) == 0 for jump in jumps)

    def strided_offset(self, view: View) -> str:
        terms = (offset_of(index, shape, strides, "int") for index, shape, strides in self.groups(view))
        return " + ".join(term for term in terms if term != "0") or "0"

    def of_each_lane(self, view: View) -> "Run":
        """With the variable `lane` in its index. A lane past the end has the last element."""
        indices, length = list(self.indices), self.length(view)
        moved = f"{indices[self.along]} + lane"
        indices[self.along] = f"MIN({moved}, {length - 1})" if length % self.lanes else moved
        return Run(tuple(indices), self.axes)


def at(*indices: str) -> Run:
    """One element, by an index for each axis."""
    return Run(indices, (1,) * len(indices))


def lanes_within(count: int, most: int = MOST_LANES) -> int:
    """The most that divide a count."""
    return math.gcd(count, most)

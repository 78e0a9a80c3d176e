"""What the kernel writers share: operands, vector loads and stores, and the split into tasks."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.codegen.builder import Builder, Inside
from ...compiler.codegen.expr import (
    Call,
    Expr,
    Name,
    Size,
    cast,
    minimum,
    pointee,
    product_of,
    sum_of,
)
from ...compiler.codegen.extents import declare_size
from ...compiler.codegen.statements import Assign, Declare, printed
from ...compiler.ir.extents import Extent
from ...compiler.plan.calls import KernelCall, ceiling
from ...compiler.plan.views import View

TASK = Name("task")
_WORK_PER_TASK = 100_000  # in multiply-adds: some microseconds, far above the cost of handing a task out
_USUAL_TASKS, _MOST_TASKS = 24, 256
_PRELUDE = c_text.TYPES + Path(__file__).with_name("prelude.h").read_text(encoding="utf-8")

Side = tuple[int, Size]  # an axis's room, and how much of that a call needs


class Kernel(Builder):
    """Builds one C function, `kernel(operands, task)`, whose vectors have `lanes` elements."""

    def __init__(self, lanes: int, included: str = "") -> None:
        """`included` is C that the kernel calls."""
        super().__init__("long")
        self.lanes, self.functions, self._included = lanes, c_text.Functions(), included
        self._operands: list[View] = []
        self._pointers: list[Declare] = []
        self._read: dict[View, Name] = {}
        self._tasks = 1
        self._sizes, self._size_names = Builder("long"), dict[tuple[Extent, int], Name]()

    def pointer(self, view: View, *, written: bool = False) -> Name:
        """Makes a view an operand of the kernel, and returns the pointer to its first element."""
        if not written and view in self._read:
            return self._read[view]
        place, element = len(self._operands), c_text.element_type(view.dtype)
        name, kind = Name(f"p{place}"), f"{'const ' * (not written)}{element} *restrict"
        self._operands.append(view)
        self._pointers.append(Declare(kind, name.text, cast("void *", Name("operands")[place])))
        if not written:
            self._read[view] = name
        return name

    def include(self, path: Path, **sizes: object) -> None:
        self._included += c_text.with_sizes(path, sizes)

    def load_as_stored(self, view: View, address: Expr, stride: int) -> Expr:
        element = c_text.element_type(view.dtype)
        if stride == 0:
            return cast(f"v{element}", pointee(address))
        if stride == 1 or self.lanes == 1:
            return Call("LOAD", element, address)
        return Call("GATHER", element, address, stride)

    def load(self, view: View, address: Expr, stride: int, dtype: np.dtype) -> Expr:
        return c_text.from_memory(self.load_as_stored(view, address, stride), view.dtype, dtype)

    def store(self, view: View, address: Expr, stride: int, stored: Expr) -> None:
        if stride == 1 or self.lanes == 1:
            self.call("STORE", c_text.element_type(view.dtype), address, stored)
        else:
            self.call("SCATTER", c_text.element_type(view.dtype), address, stride, stored)

    def needed(self, extent: Extent | None, room: int) -> Size:
        """Returns how much of an axis a call needs. The kernel works that out before all else."""
        if extent is None:
            return room
        if (extent, room) not in self._size_names:
            name = f"needed{len(self._size_names)}"
            size = declare_size(self._sizes, name, extent, room, lambda view: pointee(self.pointer(view)))
            self._size_names[extent, room] = size
        return self._size_names[extent, room]

    def sides(self, view: View) -> list[Side]:
        return [(room, self.needed(view.extents.get(axis), room)) for axis, room in enumerate(view.shape)]

    def split_into_tasks(self, name: str, count: int, work: int, needed: Size | None = None) -> Inside[Expr]:
        """Opens a loop over this task's share of `count` items, or of as many of them as are `needed`.

        The split depends on shapes alone, never on threads.
        """
        self._tasks, index, end = tasks_for(count, work), Name(name), Name("end")
        if isinstance(needed, Expr):  # a small call pays for every task, and a large one needs no more than these
            self._tasks = min(self._tasks, _USUAL_TASKS)
        size = count if needed is None else needed
        starts = [(index, TASK * size // self._tasks), (end, (TASK + 1) * size // self._tasks)]
        return self.loop_while(index < end, Assign(index, "+=", 1), starts)

    @contextlib.contextmanager
    def split_among(self, name: str, sides: Sequence[Side], work: int) -> Iterator[Expr]:
        """Opens a loop over this task's share of the needed items of a grid, and gives each one's flat index."""
        count, needed = math.prod(room for room, _ in sides), product_of(*(size for _, size in sides))
        if isinstance(needed, int):
            with self.split_into_tasks(name, count, work) as item:
                yield item
        else:
            with self.split_into_tasks("number", count, work, needed) as number:
                yield self.let(name, flat_index(number, sides))

    @contextlib.contextmanager
    def each_vector(self, name: str, count: int) -> Iterator[Name]:
        """Opens a loop over the vectors that cover `count` elements, and gives the index at which each starts."""
        with self.loop("vector", ceiling(count, self.lanes), unroll=1) as vector:
            yield self.let(name, minimum(vector * self.lanes, count - self.lanes))

    def finish(self, name: str, flops: int) -> KernelCall:
        body = printed([*self._pointers, *self._sizes.body, *self.body])
        function = f"void kernel(char **operands, long task) {{\n{body}}}\n"
        source = f"#define LANES {self.lanes}\n{_PRELUDE}\n{self._included}{self.functions}\n\n{function}"
        return KernelCall(name, source, tuple(self._operands), self._tasks, flops)


def flat_index(number: Expr, sides: Sequence[Side]) -> Expr:
    """Returns the index in a whole grid of the item that has this number among those that are needed."""
    terms, rest, stride, run = list[Expr](), cast("unsigned", number), 1, 1
    for axis, (room, size) in reversed(list(enumerate(sides))):
        if isinstance(size, Expr) and any(outer > 1 for outer, _ in sides[:axis]):
            divisor = cast("unsigned", product_of(size, run))
            terms.append(cast("long", rest % divisor) * stride)
            rest, stride, run = rest // divisor, stride * room * run, 1
        else:
            run *= room
    return sum_of(*terms, cast("long", rest) * stride)


def tasks_for(count: int, work: int) -> int:
    """Returns how many tasks share `count` items. Past a few for each core, a task must be larger to be worthwhile."""
    tasks = max(1, min(count, work // _WORK_PER_TASK, max(_USUAL_TASKS, work // (4 * _WORK_PER_TASK)), _MOST_TASKS))
    return tasks - tasks % 2 if 1 < tasks < count else tasks


def lanes_for(count: int, widest: int) -> int:
    """Returns the widest vector that fits in `count` elements. The last one steps back to overlap the one before."""
    return min(widest, 1 << count.bit_length() - 1)

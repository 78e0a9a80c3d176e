"""One kernel under construction: its operands, its memory accesses, and its statements."""

import contextlib
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...compiler.codegen.builder import Builder, Inside
from ...compiler.codegen.c_text import element_type
from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    ExprLike,
    Name,
    Size,
    all_of,
    pointee,
    sum_of,
)
from ...compiler.codegen.extents import declare_size
from ...compiler.codegen.statements import (
    Assign,
    Barrier,
    DeclareShared,
    Jump,
    Shuffle,
    cooperates,
    printed,
)
from ...compiler.ir.combiner import Combiner
from ...compiler.ir.dtypes import HALF
from ...compiler.ir.expression import Operand
from ...compiler.ir.extents import Extent
from ...compiler.plan.calls import KernelCall, ceiling
from ...compiler.plan.views import Storage, View
from .addresses import VECTOR_LANE, Run
from .scalar_text import ScalarFunctions, computed_type, widened

PRELUDE_GOES_HERE, STAGING_GOES_HERE = "#pragma prelude\n", "#pragma staging\n"
PLAIN_THREADS = 128  # of a block whose threads do not work together
WARP = 32  # threads
MOST_SHARED_BYTES = 48 << 10  # of a kernel that any GPU can run
BLOCK, THREAD, THREADS, WARP_NUMBER, LANE = map(Name, ("BLOCK", "THREAD", "THREADS", "WARP", "LANE"))  # see prelude.h


class Operands(NamedTuple):
    """Names the views that share one parameter of a kernel."""

    storage: Storage
    start: int
    are_pixels: bool = False  # an OpenCL kernel reads them only in fours, so an image would do


class Kernel(Builder):
    warp = WARP  # the threads that can exchange numbers by shuffles

    def __init__(self, threads: int, included: str = "", *, cluster: int = 1, resident: int = 1) -> None:
        """`included` is C that the kernel calls. A multiprocessor must have the registers for `resident` blocks."""
        super().__init__("int")
        self.threads, self.functions, self._included = threads, ScalarFunctions(), included
        self.cluster, self._resident = cluster, resident
        self.left_type = HALF  # of the left operand of its matrix steps
        self._operands: dict[Operands, View] = {}
        self._written: set[Operands] = set()
        self._shared_bytes, self._names = 0, Counter[str]()

    def new_name(self, stem: str) -> str:
        self._names[stem] += 1
        return f"{stem}{self._names[stem]}_"

    def unrolled(self, name: str | Name, count: int, by: int) -> Inside[Name]:
        return self.each(name, count) if by >= count else self.loop(name, count, unroll=by)

    def each_lane(self, count: int) -> Inside[Name]:
        """Opens a loop over the lanes of a thread's vector."""
        return self.each(VECTOR_LANE, count)

    def each_mask(self) -> Inside[Expr]:
        """Opens a loop over the masks with which shuffles combine a whole warp."""
        mask = Name("mask")
        return self.loop_while(mask < WARP, Assign(mask, "*=", 2), [(mask, 1)])

    def filled(self, kind: str, name: str, *shape: int, value: ExprLike) -> Name:
        """Declares an array in registers, and sets all its elements."""
        array = self.array(kind, name, *shape)
        element: Expr = array
        with contextlib.ExitStack() as loops:
            for axis, size in enumerate(shape):
                element = element[loops.enter_context(self.each(f"i{axis}", size))]
            self.assign(element, value)
        return array

    def shuffle(self, name: str, value: Expr, mask: ExprLike) -> Name:
        self.add(Shuffle(name, value, mask))
        return Name(name)

    def barrier(self) -> None:
        if self.threads > 1:
            self.add(Barrier())

    def await_operands(self) -> None:
        """Waits for the previous kernel. Before this, only weights may be touched."""
        self.call("AWAIT_OPERANDS")

    def needed(self, extent: Extent, room: int) -> Name:
        """Declares how much of an axis a call needs. This reads memory, and so must follow `await_operands`."""
        return declare_size(self, self.new_name("needed"), extent, room, lambda view: pointee(self.pointer(view)))

    def skip_if_padding(self, view: View, axes: range, first: Expr, count: int) -> None:
        """Ends the thread if a call needs none of `count` elements, from a flat index over some of a view's axes."""
        for axis in (axis for axis in axes if axis in view.extents):
            inner = math.prod(view.shape[axis + 1 : axes.stop])
            needed, period = self.needed(view.extents[axis], view.shape[axis]), view.shape[axis] * inner
            if math.prod(view.shape[axes.start : axis]) == 1:
                self.jump_if(first >= needed * inner, Jump.RETURN)
            else:  # the elements may run on from the padding into the next line
                self.jump_if(all_of(first % period >= needed * inner, first % period + count <= period), Jump.RETURN)

    def one_item_each(self, count: int) -> tuple[Name, int]:
        """Gives each thread one of `count` items. Returns the item's number, and how many blocks that takes."""
        item = self.let("item", BLOCK * THREADS + THREAD)
        self.jump_if(item >= count, Jump.RETURN)
        return item, ceiling(count, self.threads)

    def pointer(self, view: View, *, written: bool = False) -> Expr:
        """Makes a view an operand of the kernel, and returns the pointer to its first element."""
        name, shift = self._parameter(view, written=written)
        return name + shift

    def _parameter(self, view: View, *, written: bool = False, from_start: bool = False) -> tuple[Name, Size]:
        """Returns a parameter and the view's offset from it. tinygrad can pass a part of any buffer but an input."""
        start = 0 if from_start or view.storage.is_input else view.offset
        return self._named(view, Operands(view.storage, start), written=written), view.offset - start

    def _named(self, view: View, key: Operands, *, written: bool = False) -> Name:
        if key not in self._operands:
            self._operands[key] = replace(view, offset=key.start)
        if written:
            self._written.add(key)
        return Name(f"p{list(self._operands).index(key)}")

    def address(
        self, view: View, run: Run, inside: Expr | None = None, *, written: bool = False, more: Expr | int = 0
    ) -> Expr:
        """Returns the first lane's address or, where `inside` is false, a harmless one, so a load needs no branch."""
        name, shift = self._parameter(view, written=written, from_start=inside is not None)
        return name + self._index(view, run, inside, shift, more)

    def _index(self, view: View, run: Run, inside: Expr | None, shift: Size, more: Size = 0) -> Expr:
        picked = (
            Call("clamped", self.element(pick.indices, run._replace(lanes=1)), pick.count) * pick.stride
            for pick in view.picks
        )
        return or_zero(inside, sum_of(shift, *run.strided_terms(view), *picked, more))

    def _lane_address(self, view: View, run: Run, inside: Expr | None = None, *, written: bool = False) -> Expr:
        step = run.step(view) if run.lanes > 1 else 0
        if step is None:
            return self.address(view, run.of_each_lane(view), inside, written=written)
        return self.address(view, run, inside, written=written, more=VECTOR_LANE * step if step else 0)

    def element(self, view: View, run: Run, inside: Expr | None = None) -> Expr:
        """Returns the run's element. If it has several, this is the one at VECTOR_LANE."""
        return self.read(self._lane_address(view, run, inside), view.dtype)

    def put(self, view: View, run: Run, value: ExprLike) -> None:
        """Stores that element."""
        self.assign(pointee(self._lane_address(view, run, written=True)), value)

    def read(self, address: Expr, dtype: np.dtype) -> Expr:
        return pointee(address)

    def register_type(self, dtype: np.dtype) -> str:
        """Returns the type that holds an element once it is loaded."""
        return element_type(dtype)

    def load(self, array: Expr, view: View, run: Run, inside: Expr | None = None) -> None:
        if run.is_one_access(view):
            self.call("LOAD", element_type(view.dtype), run.lanes, array, self.address(view, run, inside))
        elif len(view.picks) == 1 and run.is_one_access(view.picks[0].indices):
            self._gather(array, view, run, inside)
        else:
            with self.each_lane(run.lanes) as lane:
                self.assign(array[lane], self.element(view, run, inside))

    def _gather(self, array: Expr, view: View, run: Run, inside: Expr | None) -> None:
        """Loads the lanes' indices together, where they lie side by side."""
        (pick,), unpicked = view.picks, replace(view, picks=())
        with self.block():
            indices = self.array(self.register_type(pick.indices.dtype), "indices", run.lanes)
            self.load(indices, pick.indices, run, inside)
            with self.each_lane(run.lanes) as lane:
                picked = or_zero(inside, Call("clamped", indices[lane], pick.count) * pick.stride)
                self.assign(array[lane], self.read(self._lane_address(unpicked, run, inside) + picked, view.dtype))

    def store(self, view: View, run: Run, value: Expr) -> None:
        """Stores a value that depends on VECTOR_LANE to each of the run's elements."""
        if run.is_one_access(view):
            self.call("STORE", element_type(view.dtype), run.lanes, self.address(view, run, written=True), value)
            return
        length = run.length(view)
        with self.each_lane(run.lanes) as lane:
            is_inside = run.indices[run.along] + lane < length
            with self.when(is_inside) if length % run.lanes else contextlib.nullcontext():
                self.put(view, run, value)

    def reserve_shared(self, size: int) -> None:
        self._shared_bytes = max(self._shared_bytes, size)

    def shared_array(self, name: str, dtype: np.dtype, *shape: int) -> Name:
        self.reserve_shared(math.prod(shape) * widened(dtype).itemsize)
        self.add(DeclareShared(computed_type(dtype), name, shape))
        return Name(name)

    def combining(self, combiner: Combiner, dtype: np.dtype) -> str:
        """Defines a function that combines two elements, and returns its name."""
        both = combiner.of_two(Operand(dtype, 0), Operand(dtype, 1))
        parameters = [f"{computed_type(dtype)} x{place}" for place in range(2)]
        return self.functions.define(f"{combiner.value}_of_{computed_type(dtype)}", parameters, both)

    def finish(self, name: str, blocks: int, flops: int, tuning_id: str | None = None) -> KernelCall:
        operands = tuple(self._operands.values())
        sizes = {
            "THREADS": self.threads,
            "CLUSTER": self.cluster,
            "RESIDENT_BLOCKS": self._resident,
            "SHARED_BYTES": self._shared_bytes,
            "COOPERATES": int(cooperates(self.body)),
            "LEFT_TYPE": element_type(self.left_type),
            "MULTIPLIES_BYTES": int(self.left_type.itemsize == 1),
            "EACH_OF(list)": ", ".join(f"list[{place}]" for place in range(len(operands))),
        }
        source = "".join(f"#define {word} {size}\n" for word, size in sizes.items()) + PRELUDE_GOES_HERE
        source += f"{self._included}{self.functions}\n\n{self._heading(name)} {{\n{printed(self.body)}}}\n"
        written = tuple(place for place, key in enumerate(self._operands) if key in self._written)
        settings = self.threads, written, tuning_id
        return KernelCall(name, source, operands, blocks, flops, (), *settings, shared_bytes=self._shared_bytes)

    def _heading(self, name: str) -> str:
        # Only weights are `restrict`. It lets loads move ahead of AWAIT_OPERANDS.
        parameters = (
            f"const {kind} *restrict p{place}" if view.storage.data is not None else f"{kind} *p{place}"
            for place, view in enumerate(self._operands.values())
            for kind in [element_type(view.dtype)]
        )
        return f"KERNEL({name}, {', '.join(parameters)})"


def or_zero(inside: Expr | None, value: Expr, zero: ExprLike = 0) -> Expr:
    return value if inside is None else Conditional(inside, value, zero)

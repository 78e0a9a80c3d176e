"""One kernel under construction: its operands, its memory accesses, and its text."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...compiler.codegen.c_text import element_type
from ...compiler.ir.combiner import Combiner
from ...compiler.ir.expression import Operand
from ...compiler.plan.calls import KernelCall, ceiling
from ...compiler.plan.views import Storage, View
from .addresses import Run
from .gpu import MOST_SHARED_BYTES
from .scalar_text import ScalarFunctions, computed_type, widened

PRELUDE_GOES_HERE = "#pragma prelude\n"
PLAIN_THREADS = 128  # of a block whose threads do not work together
_COOPERATING = ("BARRIER(", "SHUFFLE(", "MATRIX_STEP(")


class Kernel:
    def __init__(self, threads: int, included: str = "") -> None:
        """`included` is C that the kernel calls."""
        self.threads, self.functions, self._included = threads, ScalarFunctions(), included
        self._operands: dict[tuple[Storage, int], View] = {}
        self._written: set[tuple[Storage, int]] = set()
        self._lines: list[str] = []
        self._depth, self._shared_bytes = 1, 0

    def add(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines if line]

    @contextlib.contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        self.add(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    def loop(self, index: str, count: int, unrolled: int) -> contextlib.AbstractContextManager[None]:
        if unrolled >= count:
            return self.block(f"EACH({index}, {count})")
        self.add(f"#pragma unroll {unrolled}")
        return self.block(f"for (int {index} = 0; {index} < {count}; {index}++)")

    def one_item_each(self, count: int) -> int:
        """Gives each thread an `item`, and returns the blocks that it takes."""
        self.add("int item = BLOCK * THREADS + THREAD;", f"if (item >= {count}) return;")
        return ceiling(count, self.threads)

    def pointer(self, view: View, *, written: bool = False) -> str:
        """To the view's first element."""
        name, shift = self._parameter(view, written=written)
        return f"({name} + {shift})" if shift else name

    def _parameter(self, view: View, *, written: bool = False, from_start: bool = False) -> tuple[str, int]:
        """With what must be added to it. tinygrad can give a kernel a part of any buffer but an input."""
        start = 0 if from_start or view.storage.is_input else view.offset
        self._operands.setdefault((view.storage, start), replace(view, offset=start))
        if written:
            self._written.add((view.storage, start))
        return f"p{list(self._operands).index((view.storage, start))}", view.offset - start

    def offset(self, view: View, run: Run) -> str:
        """Of the first lane, from the view's first element."""
        first = replace(run, lanes=1)
        picked = (f"clamped({self.element(pick.indices, first)}, {pick.count}) * {pick.stride}" for pick in view.picks)
        return " + ".join([run.strided_offset(view), *picked])

    def address(self, view: View, run: Run, inside: str = "", *, written: bool = False, more: str = "") -> str:
        """Where `inside` is false, it is that of some harmless element, so that a load needs no branch."""
        name, shift = self._parameter(view, written=written, from_start=bool(inside))
        offset = " + ".join(filter(None, [str(shift or ""), self.offset(view, run), more]))
        return f"{name} + ({inside} ? {offset} : 0)" if inside else f"{name} + ({offset})"

    def element(self, view: View, run: Run, inside: str = "", *, written: bool = False) -> str:
        """That of the variable `lane`, if the run has several."""
        step = run.step(view) if run.lanes > 1 else 0
        if step is None:
            return f"*({self.address(view, run.of_each_lane(view), inside, written=written)})"
        return f"*({self.address(view, run, inside, written=written, more=f'lane * {step}' if step else '')})"

    def load(self, array: str, view: View, run: Run, inside: str = "") -> None:
        if run.is_one_access(view):
            self.add(f"LOAD({element_type(view.dtype)}, {run.lanes}, {array}, {self.address(view, run, inside)});")
        else:
            self.add(f"EACH(lane, {run.lanes}) {array}[lane] = {self.element(view, run, inside)};")

    def store(self, view: View, run: Run, value: str) -> None:
        """`value` is an expression in `lane`."""
        if run.is_one_access(view):
            self.add(
                f"STORE({element_type(view.dtype)}, {run.lanes}, {self.address(view, run, written=True)}, {value});"
            )
            return
        length = run.length(view)
        test = f"if ({run.indices[run.along]} + lane < {length}) " if length % run.lanes else ""
        self.add(f"EACH(lane, {run.lanes}) {test}{self.element(view, run, written=True)} = {value};")

    def share(self, name: str, dtype: np.dtype, shape: Sequence[int]) -> None:
        """Declares an array in the block's memory. All of them start at the same place."""
        self._shared_bytes = max(self._shared_bytes, math.prod(shape) * widened(dtype).itemsize)
        assert self._shared_bytes <= MOST_SHARED_BYTES
        self.add(f"{computed_type(dtype)} (*{name}){''.join(f'[{size}]' for size in shape[1:])} = SHARED;")

    def combining(self, combiner: Combiner, dtype: np.dtype) -> str:
        """The name of a function of two elements."""
        both = combiner.of_two(Operand(dtype, 0), Operand(dtype, 1))
        parameters = [f"{computed_type(dtype)} x{place}" for place in range(2)]
        return self.functions.define(f"{combiner.value}_of_{computed_type(dtype)}", parameters, both)

    def finish(self, name: str, blocks: int, flops: int, tuning_id: str | None = None) -> KernelCall:
        body, operands = "\n".join(self._lines), tuple(self._operands.values())
        # Only weights are `restrict`. It lets loads move ahead of AWAIT_OPERANDS.
        parameters = (
            f"const {kind} *restrict p{place}" if view.storage.data is not None else f"{kind} *p{place}"
            for place, view in enumerate(operands)
            for kind in [element_type(view.dtype)]
        )
        sizes = {
            "THREADS": self.threads,
            "SHARED_BYTES": self._shared_bytes,
            "COOPERATES": int(any(word in body for word in _COOPERATING)),
            "EACH_OF(list)": ", ".join(f"list[{place}]" for place in range(len(operands))),
        }
        source = "".join(f"#define {word} {size}\n" for word, size in sizes.items()) + PRELUDE_GOES_HERE
        source += f"{self._included}{self.functions}\n\nKERNEL({name}, {', '.join(parameters)}) {{\n{body}\n}}\n"
        written = tuple(place for place, key in enumerate(self._operands) if key in self._written)
        return KernelCall(name, source, operands, blocks, flops, (), self.threads, written, tuning_id)

"""Copies panels of a matrix into shared memory, in the form that staging.h describes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...compiler.codegen.expr import Call, Expr, Name, all_of
from ...compiler.plan.calls import ceiling
from .fragments import FRAGMENT
from .gpu import Gpu
from .kernel import STAGING_GOES_HERE, THREAD, Kernel
from .matrices import MatrixReader
from .occupancy import spreading_bytes

PANEL_DEPTH, LINE_BYTES = 64, 128  # that depth is in halves. A line holds twice as many bytes
IN_A_LINE = PANEL_DEPTH // FRAGMENT  # fragments, each of which has a thread
PADDING = 8  # floats after a row of sums, with which the pairs that a warp stores lie in different banks


def staging_kernel(threads: int, cluster: int, blocks: int, resident: int, gpu: Gpu, instructions: str) -> Kernel:
    """`instructions` defines those of warpgroups.py that the kernel uses, if any."""
    included = f"#define WARPGROUPS {int(bool(instructions))}\n{STAGING_GOES_HERE}{instructions}"
    kernel = Kernel(threads, included, cluster=cluster, resident=min(resident, ceiling(blocks, gpu.multiprocessors)))
    kernel.reserve_shared(spreading_bytes(blocks, gpu))
    return kernel


class Panel(NamedTuple):
    """Describes which of a matrix's lines a panel holds."""

    reader: MatrixReader
    lines: int
    first: Expr
    # The lines end here. Past it the panel keeps what it held, unless the matrix's own `lines` asks for zeros.
    end: int | None = None
    line_at: Callable[[Expr], Expr] = lambda line: line

    @property
    def passes(self) -> int:
        return ceiling(self.lines * IN_A_LINE, self.reader.kernel.threads)

    @contextlib.contextmanager
    def each_pass(self) -> Iterator[tuple[Expr, Name]]:
        """Opens a loop over the thread's fragments. Gives each one's number, and its line within the panel."""
        kernel = self.reader.kernel
        with kernel.each("pass", self.passes) as number:
            yield number, kernel.let("own_line", THREAD // IN_A_LINE + number * (kernel.threads // IN_A_LINE))

    def when_copied(self, line: Expr) -> contextlib.AbstractContextManager[None]:
        kernel = self.reader.kernel
        tests = [line < self.lines] if self.lines * IN_A_LINE % kernel.threads else []
        # A formula's loads start together only if there is no branch between them.
        if (
            self.end is not None
            and self.end % self.lines
            and (self.reader.matrix.is_plain or self.end < self.lines // 2)
        ):
            tests.append(self.first + line < self.end)
        return kernel.when(all_of(*tests)) if tests else contextlib.nullcontext()

    def copy(self, place: Expr | int, first_depth: Expr | int) -> None:
        with self.each_pass() as (_, line), self.when_copied(line):
            depth = own_depth(first_depth, self.reader.layout.elements)
            self.reader.stage(own_place(place, line), self.line_at(self.first + line), depth)


def own_place(panel: Expr | int, line: Expr) -> Expr:
    return panel + Call("FRAGMENT_PLACE", line, THREAD % IN_A_LINE)


def own_depth(first_depth: Expr | int, in_a_fragment: int = FRAGMENT) -> Expr:
    return first_depth + THREAD % IN_A_LINE * in_a_fragment

"""The operands of a matrix product, and the code with which a lane reads its share of one."""

import math
from dataclasses import dataclass, replace

from ...compiler.ir.dtypes import HALF
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import Run, lanes_within
from .kernel import Kernel
from .reader import Reader
from .seating import FRAGMENT, Seating


@dataclass(frozen=True)
class Margin:
    """A padded axis of an image. The view's offsets are the places along it, and outside it the matrix holds zeros."""

    places: View
    side: int


@dataclass(frozen=True)
class Matrix:
    """A stack of lines: the rows of a left operand, or the columns of a right one."""

    formula: Formula
    axes: tuple[int, int, int]  # how many of its views' axes count the stack, the lines and the depth
    margins: tuple[Margin, ...] = ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(math.prod(shape) for _, shape, _ in self.run(1).groups(self.formula.operands[0]))

    def run(self, lanes: int, along: int = -1) -> Run:
        return Run(("batch", "line", "depth"), self.axes, lanes, along)

    def lanes_along_depth(self, most: int) -> int:
        """So many that are all inside or all outside."""
        if not self.margins:
            return lanes_within(self.sizes[2], most)
        is_crossed = any(margin.places.strides[-1] for margin in self.margins)
        return 1 if is_crossed else lanes_within(self.margins[0].places.shape[-1], most)

    @property
    def runs_along_depth(self) -> bool:
        run = self.run(self.lanes_along_depth(FRAGMENT))
        return run.lanes > 1 and all(run.is_one_access(view) or run.step(view) == 0 for view in self.formula.operands)

    @property
    def is_plain(self) -> bool:
        """Whether a fragment is one load, and no more."""
        if not self.formula.only_reads or self.lanes_along_depth(FRAGMENT) < FRAGMENT:
            return False
        (view,) = self.formula.operands
        return view.dtype == HALF and self.run(FRAGMENT).is_one_access(view)


def _declare_inside(kernel: Kernel, matrix: Matrix, reach: int) -> str:
    """`reach` is the depth up to which the kernel reads."""
    tests = [f"depth < {matrix.sizes[2]}"] * (reach > matrix.sizes[2])
    for margin in matrix.margins:
        tests.append(
            f"(unsigned)({margin.places.offset} + {matrix.run(1).strided_offset(margin.places)}) < {margin.side}"
        )
    kernel.add(f"flag inside = {' & '.join(tests)};" if tests else "")
    return "inside" if tests else ""


def _or_zero(inside: str, value: str, zero: str = "0") -> str:
    return f"{inside} ? {value} : {zero}" if inside else value


def read_along_depth(
    kernel: Kernel, name: str, matrix: Matrix, array: str, count: int, line: str, reach: int, depth: str = "first_depth"
) -> None:
    """Fills an array with a line's `count` elements from a depth on."""
    lanes = matrix.lanes_along_depth(count)
    with kernel.block(f"EACH(part, {count // lanes})"):
        kernel.add(f"int line = MIN({line}, {matrix.sizes[1] - 1}), depth = {depth} + part * {lanes};")
        inside = _declare_inside(kernel, matrix, reach)
        reader = Reader(kernel, name, matrix.formula, matrix.run(lanes))
        reader.load(inside=inside)
        kernel.add(f"EACH(lane, {lanes}) {array}[part * {lanes} + lane] = {_or_zero(inside, reader.value())};")


def read_across_lines(
    kernel: Kernel, name: str, matrix: Matrix, array: str, lines: int, count: int, line: str, reach: int
) -> None:
    """The same from `first_depth` on, for lines that lie side by side, from a multiple of their number on."""
    with kernel.block(f"EACH(part, {count})"):
        kernel.add(f"int line = MIN({line}, {(matrix.sizes[1] - 1) // lines * lines}), depth = first_depth + part;")
        inside = _declare_inside(kernel, matrix, reach)
        reader = Reader(kernel, name, matrix.formula, replace(matrix.run(lines), along=1))
        reader.load(inside=inside)
        kernel.add(f"EACH(lane, {lines}) {array}[lane][part] = {_or_zero(inside, reader.value())};")


def _read_fragment(kernel: Kernel, name: str, matrix: Matrix, fragment: str, line: str, depth: str, reach: int) -> None:
    if matrix.is_plain:
        address, inside = _locate_fragment(kernel, matrix, line, depth, reach)
        kernel.add(
            f"Fragment loaded = LOAD_FRAGMENT({address});", f"{fragment} = {_or_zero(inside, 'loaded', '(Fragment)0')};"
        )
    else:
        kernel.add(f"f16 elements[{FRAGMENT}];")
        read_along_depth(kernel, name, matrix, "elements", FRAGMENT, line, reach, depth)
        kernel.add(f"{fragment} = FRAGMENT_OF(elements);")


def _locate_fragment(kernel: Kernel, matrix: Matrix, line: str, depth: str, reach: int) -> tuple[str, str]:
    kernel.add(f"int line = MIN({line}, {matrix.sizes[1] - 1}), depth = {depth};")
    inside = _declare_inside(kernel, matrix, reach)
    return kernel.address(matrix.formula.operands[0], matrix.run(FRAGMENT), inside), inside


def _row_and_depth(first_row: str, seating: Seating) -> tuple[str, str]:
    """Of a lane's fragment `i` of the left operand."""
    line, depth = seating.line_and_depth("i")
    return f"{first_row} + {seating.seats} * {line} + {seating.seat}", depth


def read_left(
    kernel: Kernel, name: str, matrix: Matrix, array: str, m: int, first_row: str, reach: int, seating: Seating
) -> None:
    """A lane's share of the left operand of a matrix step."""
    with kernel.block(f"EACH(i, {2 * m})"):
        _read_fragment(kernel, name, matrix, f"{array}[i]", *_row_and_depth(first_row, seating), reach)


def locate_left(
    kernel: Kernel, matrix: Matrix, slot: str, m: int, first_row: str, reach: int, seating: Seating
) -> None:
    """The first half of `read_left`, for a plain matrix. It touches no memory, and fills `places` and `are_inside`."""
    with kernel.block(f"EACH(i, {2 * m})"):
        address, inside = _locate_fragment(kernel, matrix, *_row_and_depth(first_row, seating), reach)
        kernel.add(f"places[{slot}][i] = {address};", f"are_inside[{slot}][i] = {inside or 1};")


def read_right(
    kernel: Kernel, name: str, matrix: Matrix, array: str, n: int, first_column: str, reach: int, seating: Seating
) -> None:
    lines, (line, depth) = n // seating.fragments, seating.line_and_depth("j")
    own_column = f"{first_column} + {lines} * ({seating.seat})"
    if matrix.runs_along_depth:
        with kernel.block(f"EACH(j, {n})"):
            _read_fragment(kernel, name, matrix, f"{array}[j]", f"{own_column} + {line}", depth, reach)
        return
    with kernel.block():
        count = FRAGMENT * seating.fragments
        kernel.add(f"f16 elements[{lines}][{count}];")
        read_across_lines(kernel, name, matrix, "elements", lines, count, own_column, reach)
        kernel.add(f"EACH(j, {n}) {array}[j] = FRAGMENT_OF(elements[{line}] + j % {seating.fragments} * {FRAGMENT});")

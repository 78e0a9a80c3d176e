"""The operands of a matrix product, and the code with which a lane reads its share of one."""

import math
from typing import NamedTuple

import numpy as np

from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    Name,
    cast,
    joined,
    minimum,
    sum_of,
)
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View, merged
from .addresses import VECTOR_LANE, Run, lanes_within
from .fragments import FRAGMENT, ON_TENSOR_CORES, FragmentLayout, layout_for
from .kernel import Kernel, or_zero
from .reader import Reader
from .results import BATCH

FIRST_DEPTH = Name("first_depth")  # of a lane's elements in the current step
NO_FRAGMENT = cast("Fragment", 0)
_LINE, _DEPTH = Name("line"), Name("depth")
_SHORT_PIECE = 64  # bytes


class Margin(NamedTuple):
    """Describes a padded axis of an image. Each offset in `places` is an index along it; past `side` is the fill."""

    places: View
    side: int


class Codes(NamedTuple):
    """Says that a matrix's views are scales, words with a fragment's codes each, and any zero points."""

    bits: int
    zero: int  # if there is no view of zero points


class Matrix(NamedTuple):
    """Views an operand as a stack of lines along the depth: the rows of a left operand, or the columns of a right."""

    formula: Formula
    axes: tuple[int, int, int]  # how many of its views' axes count the stack, the lines and the depth
    margins: tuple[Margin, ...] = ()
    depth: Expr | None = None  # past which it counts as zeros, if only a call can tell
    lines: Expr | int | None = None  # past which its lines count as zeros. Otherwise the last one is repeated
    codes: Codes | None = None
    fill: int = 0  # a byte that stands in the place of those zeros. Past the depth, the weights are zeros anyway

    @property
    def in_a_fragment(self) -> int:
        return layout_for(self.formula.expression.dtype).elements

    @property
    def filled_fragment(self) -> Expr:
        return cast("Fragment", f"{self.fill % 256 * 0x01010101:#x}")

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(math.prod(shape) for _, shape, _ in self.run(1).groups(self.formula.operands[0]))

    def run(self, lanes: int, along: int = -1) -> Run:
        return Run((BATCH, _LINE, _DEPTH), self.axes, lanes, along)

    def lanes_along_depth(self, most: int) -> int:
        """Returns the widest load along the depth that cannot straddle the padding."""
        if not self.margins:
            return lanes_within(self.sizes[2], most)
        is_crossed = any(margin.places.strides[-1] for margin in self.margins)
        return 1 if is_crossed else lanes_within(self.margins[0].places.shape[-1], most)

    @property
    def runs_along_depth(self) -> bool:
        run = self.run(self.lanes_along_depth(self.in_a_fragment))
        return run.lanes > 1 and all(run.is_one_access(view) or run.step(view) == 0 for view in self.formula.operands)

    @property
    def is_in_short_pieces(self) -> bool:
        """Returns whether a plain matrix's line lies in several places, each well under a cache line long."""
        *_, (_, shape, strides) = self.run(1).groups(view := self.formula.operands[0])
        pieces = merged(shape, strides)
        return self.is_plain and len(pieces) > 1 and pieces[-1][0] * view.dtype.itemsize < _SHORT_PIECE

    @property
    def is_constant(self) -> bool:
        return all(view.storage.data is not None and not view.picks for view in self.formula.operands)

    @property
    def is_plain(self) -> bool:
        """Returns whether a fragment is a single load, with nothing to compute."""
        count, dtype = self.in_a_fragment, self.formula.expression.dtype
        if self.codes or not self.formula.only_reads or self.depth is not None or self.lanes_along_depth(count) < count:
            return False
        (view,) = self.formula.operands
        is_as_stored = dtype in ON_TENSOR_CORES and view.dtype.itemsize == dtype.itemsize
        return is_as_stored and self.run(count).is_one_access(view)


class MatrixReader(NamedTuple):
    """Writes the code with which a lane reads its share of a matrix, from FIRST_DEPTH on."""

    kernel: Kernel
    name: str
    matrix: Matrix
    reach: int  # the depth up to which the kernel reads. What is past the matrix counts as zeros
    layout: FragmentLayout

    def _locate(self, line: Expr, depth: Expr, lines: int = 1) -> Expr | None:
        """Declares the indices of the matrix's run. Returns whether they are inside it, or None if they must be."""
        matrix, (_, all_lines, whole_depth) = self.matrix, self.matrix.sizes
        self.kernel.let(_LINE, minimum(line, (all_lines - 1) // lines * lines))
        self.kernel.let(_DEPTH, depth)
        tests = [_DEPTH < whole_depth] if self.reach > whole_depth else []
        tests = tests if matrix.depth is None else [_DEPTH < matrix.depth]
        tests += [] if matrix.lines is None else [line < matrix.lines]
        for places, side in matrix.margins:
            tests.append(cast("unsigned", sum_of(places.offset, *matrix.run(1).strided_terms(places))) < side)
        return self.kernel.let("inside", joined("&", *tests), "flag") if tests else None

    def _read(self, target: Expr, run: Run, inside: Expr | None) -> None:
        reader = Reader(self.kernel, self.name, self.matrix.formula, run)
        reader.load(inside=inside)
        with self.kernel.each_lane(run.lanes) as lane:
            if self.matrix.depth is not None and run.along == -1:
                inside = _DEPTH + lane < self.matrix.depth
            self.kernel.assign(target, or_zero(inside, reader.value(), self.matrix.fill))

    def along_depth(self, array: Expr, count: int, line: Expr, depth: Expr | int = FIRST_DEPTH) -> None:
        """Fills an array with `count` elements of a line."""
        lanes = self.matrix.lanes_along_depth(count)
        with self.kernel.each("part", count // lanes) as part:
            inside = self._locate(line, depth + part * lanes)
            self._read(array[part * lanes + VECTOR_LANE], self.matrix.run(lanes), inside)

    def across_lines(self, array: Expr, lines: int, count: int, line: Expr) -> None:
        """Fills an array with `count` elements of each of several adjacent lines. `line` is a multiple of `lines`."""
        with self.kernel.each("part", count) as part:
            inside = self._locate(line, FIRST_DEPTH + part, lines)
            self._read(array[VECTOR_LANE][part], self.matrix.run(lines, along=1), inside)

    def _fragment_address(self, line: Expr, depth: Expr) -> tuple[Expr, Expr | None]:
        inside, run = self._locate(line, depth), self.matrix.run(self.layout.elements)
        return self.kernel.address(self.matrix.formula.operands[0], run, inside), inside

    def fragment(self, target: Expr, line: Expr, depth: Expr) -> None:
        if codes := self.matrix.codes:
            inside, run = self._locate(line, depth), self.matrix.run(1)
            scale, word, *zero = (self.kernel.element(view, run, inside) for view in self.matrix.formula.operands)
            scale = self.kernel.let("scale", scale, "f32")
            unpacked = Call("unpacked", codes.bits, word, zero[0] if zero else codes.zero, or_zero(inside, scale))
            self.kernel.assign(target, unpacked)
        elif self.matrix.is_plain:
            address, inside = self._fragment_address(line, depth)
            loaded = self.kernel.let("loaded", Call("LOAD_FRAGMENT", address), "Fragment")
            self.kernel.assign(target, or_zero(inside, loaded, self.matrix.filled_fragment))
        else:
            elements = self.kernel.array("LEFT_TYPE", "elements", self.layout.elements)
            self.along_depth(elements, self.layout.elements, line, depth)
            self.kernel.assign(target, Call("FRAGMENT_OF", elements))

    def stage(self, place: Expr, line: Expr, depth: Expr) -> None:
        """Puts a fragment in shared memory. That of a plain matrix only starts to be copied."""
        if self.matrix.is_plain:
            address, inside = self._fragment_address(line, depth)
            if inside is not None and self.matrix.fill:  # a copy can fill only with zeros
                filled = View.of(np.full(self.layout.elements, self.matrix.fill, self.matrix.formula.expression.dtype))
                address = Conditional(inside, address, self.kernel.pointer(filled))
                # Past the depth, zeros serve as well. There, every thread would queue to read the one filled fragment.
                inside = _DEPTH < self.matrix.sizes[2] if self.reach > self.matrix.sizes[2] else None
            self.kernel.call("COPY_AHEAD", place, address, 1 if inside is None else inside)
        else:
            self.fragment(Call("STAGED_FRAGMENT", place), line, depth)

    def _row_and_depth(self, first_row: Expr, fragment: Expr) -> tuple[Expr, Expr]:
        line, depth = self.layout.line_and_depth(fragment, FIRST_DEPTH)
        return first_row + self.layout.groups * line + self.layout.group, depth

    def left_fragments(self, array: Expr, m: int, first_row: Expr) -> None:
        """Reads a lane's share of the left operand of a matrix step."""
        with self.kernel.each("i", 2 * m) as i:
            self.fragment(array[i], *self._row_and_depth(first_row, i))

    def locate_left_fragments(self, addresses: Expr, are_inside: Expr, m: int, first_row: Expr) -> None:
        """Only finds where those fragments are in a plain matrix, which touches no memory."""
        with self.kernel.each("i", 2 * m) as i:
            address, inside = self._fragment_address(*self._row_and_depth(first_row, i))
            self.kernel.assign(addresses[i], address)
            self.kernel.assign(are_inside[i], 1 if inside is None else inside)

    def right_fragments(self, array: Expr, n: int, first_column: Expr) -> None:
        """Reads a lane's share of the right operand of a matrix step."""
        kernel, fragments, j = self.kernel, self.layout.fragments, Name("j")
        lines, (line, depth) = n // fragments, self.layout.line_and_depth(j, FIRST_DEPTH)
        own_column = first_column + lines * self.layout.group
        if self.matrix.runs_along_depth:
            with kernel.each(j, n):
                self.fragment(array[j], own_column + line, depth)
            return
        with kernel.block():
            elements = kernel.array("LEFT_TYPE", "elements", lines, FRAGMENT * fragments)
            self.across_lines(elements, lines, FRAGMENT * fragments, own_column)
            with kernel.each(j, n):
                kernel.assign(array[j], Call("FRAGMENT_OF", elements[line] + j % fragments * FRAGMENT))

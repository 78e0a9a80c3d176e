"""The kernel for a formula with totals: a reduction, a normalisation or a softmax. A team of threads has each row."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    Name,
    all_of,
    minimum,
    negation,
    rounded_up,
)
from ...compiler.codegen.statements import (
    Barrier,
)
from ...compiler.ir.expression import Expression, Operand, Total
from ...compiler.ir.extents import Extent
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import VECTOR_LANE, Run, lanes_within
from .gpu import Gpu, power_of_two_from
from .kernel import BLOCK, LANE, THREAD, WARP, WARP_NUMBER, Kernel
from .reader import Sweep
from .scalar_text import computed_type, literal, widened

LONGEST_FUSED_ROW = 16384
_USUAL_ITERATIONS, _MOST_ITERATIONS = 4, 32  # of one thread. A longer row is cut into chunks, so that no sum drifts
_WAYS = 16  # parts of a total that a thread combines between two barriers
_RESIDENT_THREADS = 1024  # on each multiprocessor


class _Teams(NamedTuple):
    """Divides rows among teams of threads. A vector lies along a row or, if a row is not contiguous, across rows."""

    rows: int
    length: int
    across: bool
    lanes: int
    interleaved: int  # teams whose threads alternate, so that they read memory together
    members: int

    @property
    def team_count(self) -> int:
        return self.rows // self.lanes if self.across else self.rows

    @property
    def pieces(self) -> int:
        """Returns how many pieces a row has. A thread takes one in each iteration."""
        return self.length if self.across else self.length // self.lanes

    def threads(self, gpu: Gpu) -> int:
        together = self.interleaved * self.members
        return together if together > WARP else gpu.plain_threads


def _teams(rows: int, length: int, inner: int, gpu: Gpu, *, across: bool) -> _Teams:
    lanes, most = lanes_within(inner, gpu.most_lanes), gpu.most_threads
    count, pieces = (rows // lanes, length) if across else (rows, length // lanes)
    interleaved = min(power_of_two_from(ceiling(count, gpu.multiprocessors)) * 2, WARP, most) if across else 1
    within_a_warp = min(power_of_two_from(pieces), WARP // interleaved)
    members = min(max(power_of_two_from(ceiling(pieces, _USUAL_ITERATIONS)), within_a_warp), most // interleaved)
    while count * members > 2 * _RESIDENT_THREADS * gpu.multiprocessors and members > max(
        pieces // _USUAL_ITERATIONS, 1
    ):
        members //= 2
    return _Teams(rows, length, across, lanes, interleaved, members)


def rows(
    output: View, formula: Formula, shape: Sequence[int], gpu: Gpu, depth: Extent | None = None
) -> Iterator[KernelCall]:
    """Yields the kernels for a formula whose views have `shape`. The output has it too, or one element for each row."""
    axes = formula.expression.totals[0].axes
    order = sorted(formula.order_for(shape), key=lambda axis: shape[axis] > 1)
    kept, reduced = ([axis for axis in order if (axis in axes) == wanted] for wanted in (False, True))
    count, length = (math.prod(shape[axis] for axis in group) for group in (kept, reduced))
    teams = _teams(count, length, shape[order[-1]], gpu, across=order[-1] in kept)
    output, formula = output.permute(kept + reduced), formula.arranged(lambda view: view.permute(kept + reduced))
    if output.size > count or teams.pieces <= teams.members * _MOST_ITERATIONS:
        yield _kernel(output, formula, teams, (len(kept), len(reduced)), 1, depth, gpu)
        return
    (total,), chunks = formula.expression.totals, ceiling(teams.pieces, teams.members * 2 * _USUAL_ITERATIONS)
    outer = output.shape[: len(kept)]
    partial = View.new((*outer, chunks), widened(total.dtype), [len(kept), *range(len(kept))] if teams.across else None)
    partial = partial.needing({axis: extent for axis, extent in output.extents.items() if axis < len(kept)})
    yield _kernel(partial, Formula(total, formula.views), teams, (len(kept), len(reduced)), chunks, depth, gpu)

    def by_chunk(view: View) -> View:
        for axis in range(len(kept), len(shape)):
            view = view.narrow(axis, 0, 1)
        return view.regroup((*outer, 1))

    of_partial = Total(total.dtype, total.combiner, (len(kept),), Operand(total.dtype, len(formula.views)))
    others = formula.arranged(lambda view: by_chunk(view).broadcast(partial.shape)).views
    rest = Formula(formula.expression.replaced({total: of_partial}), (*others, partial))
    yield from rows(by_chunk(output).needing(partial.extents), rest.pruned(), partial.shape, gpu)


def _kernel(
    output: View, formula: Formula, teams: _Teams, axes: tuple[int, int], chunks: int, depth: Extent | None, gpu: Gpu
) -> KernelCall:
    """Writes one launch. If the rows are cut into several chunks, the output has a last axis for those."""
    kernel, together = gpu.new_kernel(teams.threads(gpu)), teams.interleaved * teams.members
    row_lanes, term_lanes = (teams.lanes, 1) if teams.across else (1, teams.lanes)
    in_a_block, iterations = kernel.threads // teams.members, ceiling(teams.pieces, teams.members * chunks)
    chunk = kernel.let("chunk", BLOCK % chunks)
    member = kernel.let("member", THREAD // teams.interleaved % teams.members)
    first_team = kernel.let("first_team", BLOCK // chunks * in_a_block + THREAD // together * teams.interleaved)
    team = kernel.let("team", first_team + THREAD % teams.interleaved)
    row, piece, term = kernel.let("row", minimum(team, teams.team_count - 1) * row_lanes), Name("piece"), Name("term")
    kernel.await_operands()
    kernel.skip_if_padding(output, range(axes[0]), BLOCK // chunks * in_a_block * row_lanes, in_a_block * row_lanes)
    pieces = rounded_up(kernel.needed(depth, teams.length), term_lanes) if depth else teams.pieces

    def locate(iteration: Expr) -> None:
        kernel.let(piece, (chunk * iterations + iteration) * teams.members + member)
        kernel.let(term, minimum(piece, teams.pieces - 1) * term_lanes)

    run = Run((row, term), axes, teams.lanes, 0 if teams.across else 1)
    sweep, known = Sweep(kernel, "row", formula, run, iterations, _USUAL_ITERATIONS, locate), dict[Expression, Expr]()
    sweep.preload()
    for number, total in enumerate(formula.expression.totals):
        partial, own = PartialTotals(kernel, number, total, row_lanes), VECTOR_LANE if teams.across else 0
        with sweep.each_iteration(2 * _USUAL_ITERATIONS) as slot, kernel.each_lane(teams.lanes):
            partial.add(own, sweep.reader.part(f"term{number}", total.term, slot, known), piece < pieces)
        if kernel.warp > 1:
            bits = range(teams.interleaved.bit_length() - 1, min(together, WARP).bit_length() - 1)
            partial.combine([1 << bit for bit in bits], LANE % teams.interleaved, teams.interleaved * (together > WARP))
        elif teams.members > 1:
            partial.combine_without_shuffles(member, teams.members, teams.interleaved)
        known[total] = partial.array[own]
    if chunks == 1 and output.size > teams.rows:
        with sweep.each_iteration(2) as slot, kernel.when(all_of(team < teams.team_count, piece < teams.pieces)):
            kernel.store(output, run, sweep.reader.part("result", formula.expression, slot, known))
    else:
        # What the formula reads outside its totals is the same all along a row, so any iteration's operands will do.
        with kernel.when(all_of(team < teams.team_count, member.equals(0))):
            place = Run((row, chunk), (axes[0], len(output.shape) - axes[0]), row_lanes, 0)
            kernel.store(output, place, sweep.reader.part("result", formula.expression, 0, known))
    kind = formula.expression.totals[-1].combiner.value if output.size == teams.rows * chunks else "rows"
    blocks, flops = ceiling(teams.team_count, in_a_block) * chunks, teams.rows * teams.length * max(formula.work, 1)
    return kernel.finish(label(kind, teams.rows, teams.length), blocks, flops)


class PartialTotals:
    """Declares a thread's part of a total, for each of `rows` rows."""

    def __init__(self, kernel: Kernel, number: int, total: Total, rows: int) -> None:
        self._kernel, self._total, self._rows = kernel, total, rows
        self._start = literal(total.combiner.start(total.dtype), total.dtype)
        self.array = kernel.filled(computed_type(total.dtype), f"total{number}", rows, value=self._start)

    def _take_in(self, row: Expr | int, value: Expr) -> None:
        combine = self._kernel.combining(self._total.combiner, self._total.dtype)
        self._kernel.assign(self.array[row], Call(combine, self.array[row], value))

    def add(self, row: Expr | int, term: Expr, is_real: Expr) -> None:
        """Adds a term without a branch, behind which the compiler would leave the term's loads."""
        loaded = self._kernel.let("next", term, computed_type(self._total.dtype))
        self._take_in(row, Conditional(is_real, loaded, self._start))

    def combine(self, masks: Sequence[int], team: Expr, teams: int) -> None:
        """Combines the parts of the warp lanes that the masks pair.

        If `teams` is not 0, that many teams span all the block's warps, whose parts then meet in shared memory.
        """
        kernel, warps = self._kernel, self._kernel.threads // WARP
        for mask in masks:
            with kernel.each_lane(self._rows) as row:
                self._take_in(row, kernel.shuffle("other", self.array[row], mask))
        if not teams:
            return
        with kernel.block():
            parts = kernel.shared_array("parts", self._total.dtype, warps, teams, self._rows)
            with kernel.when(negation(LANE & sum(masks))), kernel.each_lane(self._rows) as row:
                kernel.assign(parts[WARP_NUMBER][team][row], self.array[row])
            kernel.add(Barrier())
            with kernel.each_lane(self._rows) as row:
                kernel.assign(self.array[row], parts[0][team][row])
            with kernel.each("other", warps - 1) as other, kernel.each_lane(self._rows) as row:
                self._take_in(row, parts[other + 1][team][row])
            kernel.add(Barrier())

    def combine_without_shuffles(self, member: Expr, members: int, apart: int) -> None:
        """Combines the parts of a team in shared memory. Its members' threads lie so far `apart`."""
        kernel = self._kernel
        with kernel.block():
            parts = kernel.shared_array("parts", self._total.dtype, self._rows, kernel.threads)
            with kernel.each_lane(self._rows) as row:
                kernel.assign(parts[row][THREAD], self.array[row])
            kernel.barrier()
            while members > 1:
                ways = min(members, _WAYS)
                members //= ways
                with kernel.when(member < members), kernel.each_lane(self._rows) as row:
                    with kernel.loop("way", ways, start=1) as way:
                        self._take_in(row, parts[row][THREAD + way * (members * apart)])
                    kernel.assign(parts[row][THREAD], self.array[row])
                kernel.barrier()
            with kernel.each_lane(self._rows) as row:
                kernel.assign(self.array[row], parts[row][THREAD - member * apart])
            kernel.barrier()

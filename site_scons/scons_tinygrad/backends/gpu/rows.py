"""The kernel for a formula with totals: a reduction, a normalisation or a softmax. A team of threads has each row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...compiler.ir.expression import Expression, Operand, Total
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import Run, lanes_within
from .gpu import MOST_THREADS, WARP, Gpu, power_of_two_from
from .kernel import PLAIN_THREADS, Kernel
from .reader import Sweep
from .scalar_text import computed_type, literal, widened

LONGEST_FUSED_ROW = 16384
_USUAL_TURNS, _MOST_TURNS = 4, 32  # of one thread. A longer row is cut into stretches, so that no sum drifts
_RESIDENT_THREADS = 1024  # on each multiprocessor


@dataclass(frozen=True)
class _Teams:
    """Lanes lie along a row or, where its terms are far apart in memory, across neighbouring rows."""

    rows: int
    length: int
    across: bool
    lanes: int
    abreast: int  # teams whose threads alternate, so that they read memory together
    members: int

    @property
    def count(self) -> int:
        return self.rows // self.lanes if self.across else self.rows

    @property
    def pieces(self) -> int:
        """Of a row, each of which is one thread's turn."""
        return self.length if self.across else self.length // self.lanes

    @property
    def threads(self) -> int:
        together = self.abreast * self.members
        return together if together > WARP else PLAIN_THREADS


def _teams(rows: int, length: int, inner: int, gpu: Gpu, *, across: bool) -> _Teams:
    lanes = lanes_within(inner)
    count, pieces = (rows // lanes, length) if across else (rows, length // lanes)
    abreast = min(power_of_two_from(ceiling(count, gpu.multiprocessors)) * 2, WARP) if across else 1
    within_a_warp = min(power_of_two_from(pieces), WARP // abreast)
    members = min(max(power_of_two_from(ceiling(pieces, _USUAL_TURNS)), within_a_warp), MOST_THREADS // abreast)
    while count * members > 2 * _RESIDENT_THREADS * gpu.multiprocessors and members > max(pieces // _USUAL_TURNS, 1):
        members //= 2
    return _Teams(rows, length, across, lanes, abreast, members)


def rows(output: View, formula: Formula, shape: Sequence[int], gpu: Gpu) -> Iterator[KernelCall]:
    """The formula's views have the shape. So has the output, or else it has one element for each row."""
    axes = formula.expression.totals[0].axes
    order = sorted(formula.order_for(shape), key=lambda axis: shape[axis] > 1)
    kept, reduced = ([axis for axis in order if (axis in axes) == wanted] for wanted in (False, True))
    count, length = (math.prod(shape[axis] for axis in group) for group in (kept, reduced))
    teams = _teams(count, length, shape[order[-1]], gpu, across=order[-1] in kept)
    output, formula = output.permute(kept + reduced), formula.arranged(lambda view: view.permute(kept + reduced))
    if output.size > count or teams.pieces <= teams.members * _MOST_TURNS:
        yield _kernel(output, formula, teams, (len(kept), len(reduced)), 1)
        return
    (total,), stretches = formula.expression.totals, ceiling(teams.pieces, teams.members * 2 * _USUAL_TURNS)
    outer = output.shape[: len(kept)]
    partial = View.new(
        (*outer, stretches), widened(total.dtype), [len(kept), *range(len(kept))] if teams.across else None
    )
    yield _kernel(partial, Formula(total, formula.views), teams, (len(kept), len(reduced)), stretches)

    def by_stretch(view: View) -> View:
        for axis in range(len(kept), len(shape)):
            view = view.narrow(axis, 0, 1)
        return view.regroup((*outer, 1))

    of_partial = Total(total.dtype, total.combiner, (len(kept),), Operand(total.dtype, len(formula.views)))
    others = formula.arranged(lambda view: by_stretch(view).broadcast(partial.shape)).views
    rest = Formula(formula.expression.replaced({total: of_partial}), (*others, partial))
    yield from rows(by_stretch(output), rest.pruned(), partial.shape, gpu)


def _kernel(output: View, formula: Formula, teams: _Teams, axes: tuple[int, int], stretches: int) -> KernelCall:
    """With several stretches, the output has one axis for them after those of the rows."""
    kernel, together = Kernel(teams.threads), teams.abreast * teams.members
    row_lanes, term_lanes = (teams.lanes, 1) if teams.across else (1, teams.lanes)
    in_a_block, turns = teams.threads // teams.members, ceiling(teams.pieces, teams.members * stretches)
    kernel.add(
        f"int stretch = BLOCK % {stretches}, member = THREAD / {teams.abreast} % {teams.members};",
        f"int first_team = BLOCK / {stretches} * {in_a_block} + THREAD / {together} * {teams.abreast};",
        f"int team = first_team + THREAD % {teams.abreast};",
        f"int row = MIN(team, {teams.count - 1}) * {row_lanes};",
        "AWAIT_OPERANDS();",
    )

    def locate() -> None:
        kernel.add(
            f"int piece = (stretch * {turns} + turn) * {teams.members} + member;",
            f"int term = MIN(piece, {teams.pieces - 1}) * {term_lanes};",
        )

    run = Run(("row", "term"), axes, teams.lanes, 0 if teams.across else 1)
    sweep, known = Sweep(kernel, "row", formula, run, turns, _USUAL_TURNS, locate), dict[Expression, str]()
    sweep.preload()
    for number, total in enumerate(formula.expression.totals):
        name = start_total(kernel, number, total, row_lanes)
        own = f"{name}[{'lane' if teams.across else 0}]"
        with sweep.each_turn(2 * _USUAL_TURNS):
            term = sweep.reader.part(f"term{number}", total.term, sweep.slot, "", known)
            with kernel.block(f"EACH(lane, {teams.lanes})"):
                add_term(kernel, own, total, term, f"piece < {teams.pieces}")
        masks = [1 << bit for bit in range(teams.abreast.bit_length() - 1, min(together, WARP).bit_length() - 1)]
        join_total(kernel, name, total, row_lanes, masks, f"LANE % {teams.abreast}", teams.abreast * (together > WARP))
        known[total] = own
    if stretches == 1 and output.size > teams.rows:
        with sweep.each_turn(2), kernel.block(f"if (team < {teams.count} && piece < {teams.pieces})"):
            kernel.store(output, run, sweep.reader.part("result", formula.expression, sweep.slot, "", known))
    else:
        # What the formula reads outside its totals is the same all along a row, so any turn's operands will do.
        with kernel.block(f"if (team < {teams.count} && member == 0)"):
            place = Run(("row", "stretch"), (axes[0], len(output.shape) - axes[0]), row_lanes, 0)
            kernel.store(output, place, sweep.reader.part("result", formula.expression, "0", "", known))
    kind = formula.expression.totals[-1].combiner.value if output.size == teams.rows * stretches else "rows"
    blocks = ceiling(teams.count, in_a_block) * stretches
    return kernel.finish(
        label(kind, teams.rows, teams.length), blocks, teams.rows * teams.length * max(formula.work, 1)
    )


def start_total(kernel: Kernel, number: int, total: Total, count: int) -> str:
    """Declares a thread's share of it, for each of `count` rows."""
    name, start = f"total{number}", literal(total.combiner.start(total.dtype), total.dtype)
    kernel.add(f"{computed_type(total.dtype)} {name}[{count}];", f"EACH(lane, {count}) {name}[lane] = {start};")
    return name


def add_term(kernel: Kernel, share: str, total: Total, term: str, is_real: str) -> None:
    """With no branch, behind which the compiler would leave the term's loads."""
    start, combine = (
        literal(total.combiner.start(total.dtype), total.dtype),
        kernel.combining(total.combiner, total.dtype),
    )
    kernel.add(
        f"{computed_type(total.dtype)} next = {term};", f"{share} = {combine}({share}, {is_real} ? next : {start});"
    )


def join_total(
    kernel: Kernel, name: str, total: Total, count: int, masks: Sequence[int], seat: str, seats: int
) -> None:
    """Combines the shares of the lanes that the masks pair and, if there are `seats`, of all the block's warps."""
    combine, own = kernel.combining(total.combiner, total.dtype), f"{name}[lane]"
    kernel.add(*(f"EACH(lane, {count}) {own} = {combine}({own}, SHUFFLE({own}, {mask}));" for mask in masks))
    if not seats:
        return
    warps = kernel.threads // WARP
    with kernel.block():
        kernel.share("shares", total.dtype, (warps, seats, count))
        kernel.add(
            f"if (!(LANE & {sum(masks)})) EACH(lane, {count}) shares[WARP][{seat}][lane] = {own};",
            "BARRIER();",
            f"EACH(lane, {count}) {own} = shares[0][{seat}][lane];",
            f"EACH(other, {warps - 1}) EACH(lane, {count}) {own} = {combine}({own}, shares[other + 1][{seat}][lane]);",
            "BARRIER();",
        )

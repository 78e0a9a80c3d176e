"""The kernel for attention, which never stores its scores.

Keys and values pass through a pipeline in shared memory. For each query, a warp keeps a peak, which is near the largest
score so far, and the sums of the weights and of the weighed values, which it scales down whenever the peak is raised.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    Name,
    Size,
    address_of,
    all_of,
    minimum,
    rounded_up,
)
from ...compiler.codegen.statements import Barrier
from ...compiler.ir import formulas, scalars
from ...compiler.ir.dtypes import FLOAT, is_float
from ...compiler.ir.expression import Call as Applied
from ...compiler.ir.expression import Expression, Literal, Operand
from ...compiler.ir.extents import Extent
from ...compiler.ir.formulas import LN_2
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from .addresses import VECTOR_LANE, Run
from .attention_tiles import AttentionTile, Heads, candidates
from .fragments import FRAGMENT, MMA
from .gpu import Gpu
from .kernel import WARP_NUMBER, Kernel
from .matrices import Matrix, MatrixReader
from .reader import Produced, Reader
from .results import ALONG, BATCH, FIRST_COLUMN, FIRST_ROW, RANK, Finish, PartialSums, Results, declare_tile
from .scalar_text import literal
from .staging import LINE_BYTES, PADDING, PANEL_DEPTH, Panel, own_depth, own_place, staging_kernel
from .warpgroups import staged_instruction, weighed_instruction

_KEYS_IN_A_GROUP = 32
_SLACK = 4  # by which a score may exceed its peak, so that the sums seldom need scaling. A half holds such weights
_LOWEST = literal(-math.inf, FLOAT)
_STEP, _HALF, _GROUP = Name("step"), Name("h"), Name("group")  # a lane has two queries, which are 8 rows apart
_SCORES, _SUMS, _PEAKS, _TOTALS = map(Name, ("scores", "sums", "peaks", "totals"))
_SCORE = _SCORES[0][4 * _GROUP + VECTOR_LANE // 2][2 * _HALF + VECTOR_LANE % 2]


class Attending(NamedTuple):
    results: Results
    queries: Matrix
    keys: Sequence[Matrix]  # parts that follow one another
    values: Sequence[Matrix]  # likewise, with a line for each key
    scoring: Formula  # of the product of a query and a key. Its views are (stack..., rows..., key)
    length: Extent | None  # how many of the keys count
    zeroes_nans: bool


def attention(task: Attending, gpu: Gpu) -> KernelCall:
    (batches, rows, columns), depth = task.results.sizes, task.queries.sizes[2]
    keys = sum(part.sizes[1] for part in task.keys)
    score_cost = 0 if _plain_scale(task.scoring.expression) else 1 + task.scoring.work + 2 * len(task.scoring.operands)
    heads, name = (
        Heads(batches, rows, keys, depth, columns, score_cost, bool(task.length)),
        label("attention", batches, rows, keys, depth),
    )
    tile: AttentionTile = gpu.choose(name, candidates(heads, replace(gpu, prefers=Gpu.prefers)))
    dtype, instructions = task.queries.formula.expression.dtype, ""
    if tile.uses_warpgroups(gpu):
        instructions = staged_instruction(tile.n, dtype) + weighed_instruction(tile.width)
    kernel = staging_kernel(tile.threads, tile.splits, tile.blocks(heads), tile.resident(heads, gpu), gpu, instructions)
    kernel.left_type = dtype
    _Writer(kernel, task, heads, tile).write()
    return kernel.finish(name, tile.blocks(heads), 2 * batches * rows * keys * (depth + columns), name)


def _plain_scale(scoring: Expression) -> float | None:
    """Returns the factor, if an expression only multiplies its operand by a positive number of ordinary size."""
    if not isinstance(scoring, Applied):
        return 1 if isinstance(scoring, Operand) and scoring.place == 0 else None
    if scoring.op is scalars.CONVERT and is_float(scoring.dtype):
        return _plain_scale(scoring.parts[0])
    if scoring.op not in (scalars.MULTIPLY, scalars.DIVIDE) or not isinstance(number := scoring.parts[1], Literal):
        return None
    inner, factor = _plain_scale(scoring.parts[0]), float(number.dtype.type(number.number))
    return inner * (factor if scoring.op is scalars.MULTIPLY else 1 / factor) if inner and 1e-3 < factor < 1e3 else None


def _key_at(line: Expr) -> Expr:
    """Orders a panel's keys so that the eight scores that a lane gets from each 32 are those of adjacent keys."""
    return line // _KEYS_IN_A_GROUP * _KEYS_IN_A_GROUP + line % 8 // 2 * 8 + line % _KEYS_IN_A_GROUP // 8 * 2 + line % 2


class _Writer:
    def __init__(self, kernel: Kernel, task: Attending, heads: Heads, tile: AttentionTile) -> None:
        self._kernel, self._task, self._heads, self._tile = kernel, task, heads, tile
        self._groups, self._panel_bytes = 8 * tile.n // _KEYS_IN_A_GROUP, tile.keys * LINE_BYTES
        self._depths = range(0, heads.depth, PANEL_DEPTH)
        self._by_formula = kernel.functions.define("power", ["f32 x0"], formulas.exponential(Operand(FLOAT, 0) * LN_2))
        # A plain scale costs nothing if it joins the change of base. Peaks are then kept with both applied.
        scale = _plain_scale(task.scoring.expression)
        self._scale = scale and literal(scale / LN_2, FLOAT)
        declare_tile(kernel, task.results, tile.rows, 8 * tile.width)
        kernel.reserve_shared(tile.query_bytes(heads) + tile.stages * tile.stage_bytes(heads))
        kernel.await_operands()
        self._count: Size = kernel.needed(task.length, heads.keys) if task.length else heads.keys
        self._steps = rounded_up(self._count, tile.keys * tile.splits)
        self._is_whole = not task.length and heads.keys % (tile.keys * tile.splits) == 0
        self._own_row = kernel.let("own_row", WARP_NUMBER % tile.bands * 16)
        self._own_key = kernel.let("own_key", WARP_NUMBER // tile.bands * (8 * tile.n))

    def write(self) -> None:
        kernel, tile, ahead = self._kernel, self._tile, self._tile.ahead(self._heads)
        queries = Panel(self._reader(self._task.queries), tile.rows, FIRST_ROW, self._heads.rows)
        for number, depth in enumerate(self._depths):
            queries.copy(number * tile.rows * LINE_BYTES, depth)
        with kernel.loop(_STEP, ahead, unroll=1):
            self._fetch(_STEP)
        finish = Finish(kernel, [self._task.results], tile.rows, 8 * tile.width)
        kernel.filled("f32", _SUMS.text, 1, tile.width, 4, value=0)
        kernel.filled("f32", _PEAKS.text, 2, value=_LOWEST)
        kernel.filled("f32", _TOTALS.text, 2, value=0)
        with kernel.loop(_STEP, self._steps, unroll=1):
            kernel.call("AWAIT_COPIES", ahead - 1)
            kernel.add(Barrier())
            self._score()
            self._soften()
            values = self._stage(_STEP) + len(self._depths) * self._panel_bytes + self._own_key * LINE_BYTES
            kernel.call("WEIGHED_STEP", tile.width, tile.n // 2, _SUMS, _SCORES, values, self._panel_bytes)
            kernel.call("END_STEPS")
            kernel.call("AWAIT_STEPS", 0)
            kernel.call("SETTLE", 4 * tile.width, _SUMS)
        finish.load()
        kernel.call("AWAIT_COPIES", 0)
        kernel.add(Barrier())  # the sums take the pipeline's place
        partial = self._put_sums(finish.rows)
        finish.write(lambda: self._joined(partial, finish.lanes))

    def _reader(self, matrix: Matrix) -> MatrixReader:
        reach = ceiling(matrix.sizes[2], PANEL_DEPTH) * PANEL_DEPTH
        reach += PANEL_DEPTH * (matrix.sizes[2] > 8 * self._tile.width and matrix.sizes[2] % (8 * self._tile.width) > 0)
        return MatrixReader(self._kernel, self._kernel.new_name("staged"), matrix, reach, MMA)

    def _stage(self, step: Expr) -> Expr:
        tile = self._tile
        return tile.query_bytes(self._heads) + step % tile.stages * tile.stage_bytes(self._heads)

    def _first_key(self, step: Expr) -> Expr:
        return (RANK * self._steps + step) * self._tile.keys

    def _fetch(self, step: Expr) -> None:
        """Past the last key it takes zeros, since even with no weight a NaN among the values would spread."""
        kernel, tile = self._kernel, self._tile
        depths: list[tuple[Sequence[Matrix], Expr | int]] = [(self._task.keys, depth) for depth in self._depths]
        depths += [(self._task.values, FIRST_COLUMN + column) for column in range(0, 8 * tile.width, PANEL_DEPTH)]
        with kernel.when(step < self._steps):
            first = kernel.let("first_fetched", self._first_key(step))
            for number, (parts, depth) in enumerate(depths):
                place = self._stage(step) + number * self._panel_bytes
                with Panel(self._reader(parts[0]), tile.keys, first).each_pass() as (_, line):
                    self._fetch_line(parts, own_place(place, line), kernel.let("key", first + _key_at(line)), depth)
        kernel.call("END_COPIES")

    def _fetch_line(self, parts: Sequence[Matrix], place: Expr, key: Expr, depth: Expr | int) -> None:
        kernel, start = self._kernel, 0
        for number, part in enumerate(parts):
            end = start + part.sizes[1]
            tests = [key >= start] * (number > 0) + [key < end] * (number + 1 < len(parts))
            with kernel.when(all_of(*tests)) if tests else kernel.block():
                reader = self._reader(part if self._is_whole else part._replace(lines=self._count - start))
                reader.stage(place, key - start, own_depth(depth))
            start = end

    def _score(self) -> None:
        kernel, tile, heads = self._kernel, self._tile, self._heads
        kernel.array("f32", _SCORES.text, 1, tile.n, 4)
        kernel.call("START_STEPS", 0, _SCORES)
        for number, depth in enumerate(self._depths):
            queries = (number * tile.rows + self._own_row) * LINE_BYTES
            keys = self._stage(_STEP) + number * self._panel_bytes + self._own_key * LINE_BYTES
            steps = ceiling(min(heads.depth - depth, PANEL_DEPTH), 16)
            kernel.call("STAGED_STEP", 1, tile.n, steps, int(number > 0), _SCORES, queries, keys)
        kernel.call("END_STEPS")
        if tile.ahead(heads) < tile.steps(heads):
            self._fetch(_STEP + tile.ahead(heads))
        else:
            kernel.call("END_COPIES")
        query, key, first_key = (
            Name("query"),
            Name("key"),
            kernel.let("first_key", self._first_key(_STEP) + self._own_key),
        )
        own_keys, slot = first_key + _KEYS_IN_A_GROUP * _GROUP + MMA.first_depth, 2 * _GROUP + _HALF
        run = Run((BATCH, query, key), (*self._task.results.axes[:2], 1), FRAGMENT)
        reader = Reader(kernel, "score", self._task.scoring, run, 2 * self._groups)
        with kernel.each(_GROUP, self._groups), kernel.each(_HALF, 2):
            kernel.let(query, minimum(FIRST_ROW + self._own_row + 8 * _HALF + MMA.group, heads.rows - 1))
            kernel.let(key, minimum(own_keys, (heads.keys - 1) // FRAGMENT * FRAGMENT))
            reader.load(slot)
        kernel.call("AWAIT_STEPS", 0)
        kernel.call("SETTLE", 4 * tile.n, _SCORES)
        if not self._scale:
            with self._each_score():
                kernel.assign(_SCORE, reader.value(slot, {None: _SCORE}))
        if not self._is_whole:
            with kernel.when(first_key + 8 * tile.n > self._count), self._each_score():
                kernel.assign(_SCORE, Conditional(own_keys + VECTOR_LANE < self._count, _SCORE, _LOWEST))

    @contextlib.contextmanager
    def _each_score(self) -> Iterator[None]:
        with self._kernel.each(_GROUP, self._groups), self._kernel.each(_HALF, 2), self._kernel.each_lane(FRAGMENT):
            yield

    def _power(self, difference: Expr) -> Expr:
        """Returns the weight of a score that lies so far from the peak."""
        exponent = difference if self._scale else difference * literal(1 / LN_2, FLOAT)
        return Call("POWER_OF_TWO", exponent, Call(self._by_formula, exponent))

    def _base(self, peak: Expr) -> Expr:
        """Declares what to take from scores before their exponential. Until a key is seen, their peak is -infinity."""
        return self._kernel.let("base", Conditional(peak.equals(_LOWEST), 0, peak), "f32")

    def _soften(self) -> None:
        """Turns the scores into weights. The peak passes over a NaN, which reaches the total all the same."""
        kernel = self._kernel
        tops = kernel.filled("f32", "tops", 2, value=_LOWEST)
        with self._each_score():
            kernel.assign(tops[_HALF], Call("__builtin_fmaxf", tops[_HALF], _SCORE))
        with kernel.each("bit", 2) as bit, kernel.each(_HALF, 2):
            other = kernel.shuffle("other", tops[_HALF], bit + 1)
            kernel.assign(tops[_HALF], Call("__builtin_fmaxf", tops[_HALF], other))
        if self._scale:
            with kernel.each(_HALF, 2):
                kernel.update(tops[_HALF], "*=", self._scale)
        # A query's result must not depend on the lane's other query, which may be padding.
        first_rises, second_rises, rises = (tops[half] > _PEAKS[half] + _SLACK for half in (0, 1, _HALF))
        with kernel.when(first_rises | second_rises), kernel.each(_HALF, 2):
            peak = kernel.let("peak", Conditional(rises, tops[_HALF], _PEAKS[_HALF]), "f32")
            shrink = kernel.let("shrink", self._power(_PEAKS[_HALF] - self._base(peak)), "f32")
            kernel.assign(_PEAKS[_HALF], peak)
            kernel.update(_TOTALS[_HALF], "*=", shrink)
            with kernel.each("j", self._tile.width) as j, kernel.each("e", 2) as e:
                kernel.update(_SUMS[0][j][2 * _HALF + e], "*=", shrink)
        with self._each_score():
            scaled = _SCORE * self._scale if self._scale else _SCORE
            kernel.assign(_SCORE, self._power(scaled - self._base(_PEAKS[_HALF])))
            kernel.update(_TOTALS[_HALF], "+=", _SCORE)

    def _put_sums(self, rows: int) -> PartialSums:
        """A row's notes are its peak and its total."""
        kernel, tile = self._kernel, self._tile
        partial, part = PartialSums(kernel, tile.across, rows, 8 * tile.width, PADDING), WARP_NUMBER // tile.bands
        partial.put(part, _SUMS, 1, tile.width, self._own_row, 0)
        with kernel.each(_HALF, 2):
            with kernel.each("bit", 2) as bit:
                kernel.update(_TOTALS[_HALF], "+=", kernel.shuffle("other", _TOTALS[_HALF], bit + 1))
            down = kernel.let("down", self._own_row + 8 * _HALF + MMA.group)
            with kernel.when(MMA.member.equals(0) & (down < rows)):
                notes = address_of(partial.array[part][down][partial.columns])
                kernel.call("STORE", "f32", 2, notes, Conditional(VECTOR_LANE, _TOTALS[_HALF], _PEAKS[_HALF]))
        return partial

    def _joined(self, partial: PartialSums, lanes: int) -> Produced:
        """Brings the parts of a row, which saw different keys, to one peak."""
        kernel = self._kernel
        notes, weights = kernel.array("f32", "notes", partial.parts, 2), kernel.array("f32", "weights", partial.parts)
        peak, total = kernel.let("peak", _LOWEST, "f32"), kernel.let("total", 0, "f32")
        with kernel.each("part", partial.parts) as part:
            partial.read(notes[part], part, partial.columns, 2)
            kernel.assign(peak, Call("__builtin_fmaxf", peak, notes[part][0]))
        base = self._base(peak)
        with kernel.each("part", partial.parts) as part:
            kernel.assign(weights[part], self._power(notes[part][0] - base) if partial.parts > 1 else 1)
            kernel.update(total, "+=", weights[part] * notes[part][1])
        if self._task.zeroes_nans or self._task.length:
            is_empty = total.equals(0) if self._task.zeroes_nans else Name(str(self._count)).equals(0)
            kernel.assign(total, Conditional(is_empty, 1, total))
        result = partial.total("weighed", ALONG, lanes, weights)[VECTOR_LANE]
        result *= kernel.let("factor", Call("quick_quotient", 1, total), "f32")
        return {None: Conditional(total > 0, result, 0) if self._task.zeroes_nans else result}

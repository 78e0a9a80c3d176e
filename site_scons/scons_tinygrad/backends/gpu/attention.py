"""Two matrix products with a function of rows between them, such as a softmax, in one kernel.

A block has 16 queries. Its warps share out the keys and keep their scores in registers, where the first product leaves
them just as the second needs them.
"""

from ...compiler.codegen.expr import Call, Expr, Name, minimum
from ...compiler.codegen.statements import MatrixStep
from ...compiler.ir.expression import Expression
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from .addresses import VECTOR_LANE, Run
from .fragments import FRAGMENT, MMA
from .gpu import power_of_two_from
from .kernel import WARP_NUMBER, Kernel
from .matrices import FIRST_DEPTH, Matrix, MatrixReader
from .reader import Reader
from .results import BATCH, FIRST_COLUMN, FIRST_ROW, SUMS, Finish, Results, declare_tile
from .rows import PartialTotals
from .tiles import Tile

_KEYS_IN_A_STEP, _MOST_WARPS, _MOST_STEPS = 32, 8, 4
MOST_KEYS = _KEYS_IN_A_STEP * _MOST_WARPS * _MOST_STEPS
_UNROLLED_DEPTH_STEPS = 4
_FIRST_KEY, _STEP = Name("first_key"), Name("step")
_KEYS_OF_STEP = _FIRST_KEY + _KEYS_IN_A_STEP * _STEP  # the first of the warp's
_OWN_KEYS = _KEYS_OF_STEP + MMA.first_depth  # the first of the lane's


def attention(results: Results, queries: Matrix, keys: Matrix, weighing: Formula, values: Matrix) -> KernelCall:
    """Weighs the values by a formula of the scores, `weighing`, whose views are (stack..., query, key)."""
    (batches, rows, width), (_, count, depth) = results.sizes, keys.sizes
    steps = ceiling(count, _KEYS_IN_A_STEP * _MOST_WARPS)
    tile = Tile(1, min(power_of_two_from(ceiling(width, 8)), 8), 1, ceiling(count, _KEYS_IN_A_STEP * steps))
    kernel = Kernel(tile.threads)
    blocks = declare_tile(kernel, results, tile)
    kernel.await_operands()
    kernel.let(_FIRST_KEY, WARP_NUMBER * (steps * _KEYS_IN_A_STEP))
    finish = Finish(kernel, results, tile, MMA)
    finish.load()

    def read_values() -> Expr:
        fragments = kernel.array("Fragment", "values", steps, tile.n)
        reader = MatrixReader(kernel, "value", values, tile.splits * steps * _KEYS_IN_A_STEP, MMA)
        with kernel.each(_STEP, steps) as step:
            kernel.let(FIRST_DEPTH, _OWN_KEYS)
            reader.right_fragments(fragments[step], tile.n, FIRST_COLUMN)
        return fragments

    early = read_values() if steps == 1 else None  # with more steps, there are no registers to spare
    weights = _weigh(kernel, weighing, results, _score(kernel, queries, keys, steps), count, steps)
    fragments = read_values() if early is None else early
    with kernel.each(_STEP, steps) as step:
        kernel.add(MatrixStep(1, tile.n, SUMS, weights[step], fragments[step]))
    finish.write()
    flops = 2 * batches * rows * count * (depth + width)
    return kernel.finish(label("attention", batches, rows, count, depth), blocks, flops)


def _score(kernel: Kernel, queries: Matrix, keys: Matrix, steps: int) -> Expr:
    rounds, scores = ceiling(keys.sizes[2], MMA.step_depth), kernel.array("Sums", "scores", steps, 1, 4)
    reach = MMA.step_depth * rounds
    with kernel.each(_STEP, steps) as step, kernel.each("j", 4) as j:
        kernel.assign(scores[step][0][j], 0)
    with kernel.unrolled("round", rounds, max(_UNROLLED_DEPTH_STEPS // steps, 1)) as number:
        kernel.let(FIRST_DEPTH, MMA.step_depth * number + MMA.first_depth)
        left, right = kernel.array("Fragment", "queries", 2), kernel.array("Fragment", "keys", steps, 4)
        MatrixReader(kernel, "query", queries, reach, MMA).left_fragments(left, 1, FIRST_ROW)
        with kernel.each(_STEP, steps) as step:
            MatrixReader(kernel, "key", keys, reach, MMA).right_fragments(right[step], 4, _KEYS_OF_STEP)
        with kernel.each(_STEP, steps) as step:
            kernel.add(MatrixStep(1, 4, scores[step], left, right[step]))
    return scores


def _weigh(kernel: Kernel, weighing: Formula, results: Results, scores: Expr, count: int, steps: int) -> Expr:
    """Returns the weights as fragments. In each step a lane has the scores of eight keys, for each of two queries."""
    query, key, half = Name("query"), Name("key"), Name("h")
    run = Run((BATCH, query, key), (results.stack_axes, 1, 1), FRAGMENT)
    reader, known = Reader(kernel, "score", weighing, run, 2 * steps), dict[Expression, Expr]()
    slot, score = 2 * _STEP + half, scores[_STEP][0][VECTOR_LANE % 4][2 * half + VECTOR_LANE // 4]
    with kernel.each(_STEP, steps), kernel.each(half, 2):
        own_keys = kernel.let("own_keys", _OWN_KEYS)
        kernel.let(query, minimum(FIRST_ROW + 8 * half + MMA.group, results.sizes[1] - 1))
        kernel.let(key, minimum(own_keys, (count - 1) // FRAGMENT * FRAGMENT))
        reader.load(slot)
    for number, total in enumerate(weighing.expression.totals):
        partial = PartialTotals(kernel, number, total, 2)
        with kernel.each(_STEP, steps), kernel.each(half, 2), kernel.each_lane(FRAGMENT) as lane:
            kernel.let(own_keys, _OWN_KEYS)
            partial.add(half, reader.part(f"term{number}", total.term, slot, known, score), own_keys + lane < count)
        partial.combine([1, 2], MMA.group, MMA.groups * (count > steps * _KEYS_IN_A_STEP))
        known[total] = partial.array[half]
    weight = reader.part("weight", weighing.expression, slot, known, score)
    weights = kernel.array("Fragment", "weights", steps, 2)
    with kernel.each(_STEP, steps), kernel.each(half, 2):
        kernel.let(own_keys, _OWN_KEYS)
        elements = kernel.array("f16", "elements", FRAGMENT)
        with kernel.each_lane(FRAGMENT) as lane:
            kernel.assign(elements[lane], weight)
        with kernel.each_lane(FRAGMENT) as lane, kernel.when(own_keys + lane >= count):
            kernel.assign(elements[lane], 0)
        kernel.assign(weights[_STEP][half], Call("FRAGMENT_OF", elements))
    return weights

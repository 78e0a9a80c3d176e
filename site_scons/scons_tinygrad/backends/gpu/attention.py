"""Two matrix products with a function of rows between them, such as a softmax, in one kernel.

A block has 16 queries. Its warps share out the keys and keep their scores in registers, where the first product leaves
them just as the second needs them.
"""

from ...compiler.ir.expression import Expression
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from .addresses import Run
from .gpu import power_of_two_from
from .kernel import Kernel
from .matrices import Matrix, read_left, read_right
from .reader import Reader
from .results import Finish, Results, declare_tile
from .rows import add_term, join_total, start_total
from .seating import FRAGMENT, MMA
from .tiles import Tile

_KEYS_IN_A_STEP, _MOST_WARPS, _MOST_STEPS = 32, 8, 4
MOST_KEYS = _KEYS_IN_A_STEP * _MOST_WARPS * _MOST_STEPS
_UNROLLED_DEPTH_STEPS = 4


def attention(results: Results, queries: Matrix, keys: Matrix, weighing: Formula, values: Matrix) -> KernelCall:
    """`weighing` makes weights of the scores. Its views are (stack..., query, key)."""
    (batches, rows, width), (_, count, depth) = results.sizes, keys.sizes
    steps = ceiling(count, _KEYS_IN_A_STEP * _MOST_WARPS)
    tile = Tile(1, min(power_of_two_from(ceiling(width, 8)), 8), 1, ceiling(count, _KEYS_IN_A_STEP * steps))
    kernel = Kernel(tile.threads)
    blocks = declare_tile(kernel, results, tile)
    kernel.add("AWAIT_OPERANDS();", f"int first_key = WARP * {steps * _KEYS_IN_A_STEP};")
    finish = Finish(kernel, results, tile, MMA)
    finish.load()

    def read_values() -> None:
        kernel.add(f"Fragment values[{steps}][{tile.n}];")
        with kernel.block(f"EACH(step, {steps})"):
            kernel.add(f"int first_depth = first_key + {_KEYS_IN_A_STEP} * step + 8 * (LANE % 4);")
            reach = tile.shares * steps * _KEYS_IN_A_STEP
            read_right(kernel, "value", values, "values[step]", tile.n, "first_column", reach, MMA)

    has_spare_registers = steps == 1
    if has_spare_registers:
        read_values()
    _score(kernel, queries, keys, steps)
    _weigh(kernel, weighing, results, count, steps)
    if not has_spare_registers:
        read_values()
    kernel.add(f"EACH(step, {steps}) MATRIX_STEP(1, {tile.n}, sums, weights[step], values[step]);")
    finish.write()
    flops = 2 * batches * rows * count * (depth + width)
    return kernel.finish(label("attention", batches, rows, count, depth), blocks, flops)


def _score(kernel: Kernel, queries: Matrix, keys: Matrix, steps: int) -> None:
    rounds = ceiling(keys.sizes[2], 32)
    kernel.add(f"Sums scores[{steps}][1][4];", f"EACH(step, {steps}) EACH(j, 4) scores[step][0][j] = 0;")
    with kernel.loop("round", rounds, max(_UNROLLED_DEPTH_STEPS // steps, 1)):
        kernel.add("int first_depth = 32 * round + 8 * (LANE % 4);", f"Fragment queries[2], keys[{steps}][4];")
        read_left(kernel, "query", queries, "queries", 1, "first_row", 32 * rounds, MMA)
        with kernel.block(f"EACH(step, {steps})"):
            read_right(kernel, "key", keys, "keys[step]", 4, f"first_key + {_KEYS_IN_A_STEP} * step", 32 * rounds, MMA)
        kernel.add(f"EACH(step, {steps}) MATRIX_STEP(1, 4, scores[step], queries, keys[step]);")


def _weigh(kernel: Kernel, weighing: Formula, results: Results, count: int, steps: int) -> None:
    """In each step a lane has eight keys' scores, for each of two queries."""
    run = Run(("batch", "query", "key"), (results.stack_axes, 1, 1), FRAGMENT)
    reader, known = Reader(kernel, "score", weighing, run, 2 * steps), dict[Expression, str]()
    each, slot, score = f"EACH(step, {steps}) EACH(h, 2)", "2 * step + h", "scores[step][0][lane % 4][2 * h + lane / 4]"
    own_keys = f"int own_keys = first_key + {_KEYS_IN_A_STEP} * step + 8 * (LANE % 4);"
    with kernel.block(each):
        kernel.add(
            own_keys,
            f"int query = MIN(first_row + 8 * h + LANE / 4, {results.sizes[1] - 1});",
            f"int key = MIN(own_keys, {(count - 1) // FRAGMENT * FRAGMENT});",
        )
        reader.load(slot)
    for number, total in enumerate(weighing.expression.totals):
        name = start_total(kernel, number, total, 2)
        with kernel.block(f"{each} EACH(lane, {FRAGMENT})"):
            kernel.add(own_keys)
            term = reader.part(f"term{number}", total.term, slot, score, known)
            add_term(kernel, f"{name}[h]", total, term, f"own_keys + lane < {count}")
        join_total(kernel, name, total, 2, [1, 2], "LANE / 4", 8 * (count > steps * _KEYS_IN_A_STEP))
        known[total] = f"{name}[h]"
    weight = reader.part("weight", weighing.expression, slot, score, known)
    kernel.add(f"Fragment weights[{steps}][2];")
    with kernel.block(each):
        kernel.add(
            own_keys,
            f"f16 elements[{FRAGMENT}];",
            f"EACH(lane, {FRAGMENT}) elements[lane] = {weight};",
            f"EACH(lane, {FRAGMENT}) if (own_keys + lane >= {count}) elements[lane] = 0;",
            "weights[step][h] = FRAGMENT_OF(elements);",
        )

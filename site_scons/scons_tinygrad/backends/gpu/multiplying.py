"""Chooses a kernel for products, and writes their launch. Several that have the same left operand can share one."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

from ...compiler.codegen.statements import Jump
from ...compiler.ir.dtypes import HALF
from ...compiler.plan.calls import KernelCall, label
from . import direct, staged, staged_tiles, tiles
from .fragments import FLOAT_UNITS, FRAGMENT, MatrixUnit
from .gpu import Gpu
from .kernel import BLOCK, Kernel
from .matrices import Matrix
from .product import Product
from .results import tile_count
from .staged_tiles import StagedTile
from .staging import staging_kernel
from .tiles import Problem, Tile
from .warpgroups import staged_instruction
from .weights import Weights

_PLAIN_COST, _UNPACKING_COST = 4, 20


def multiply(products: Sequence[Product], gpu: Gpu) -> KernelCall:
    first, problem = products[0], _problem(products, gpu)
    name = label(first.kind + problem.unit.suffix, *[problem.batches] * (problem.batches > 1), *problem[1:4])
    ranked = _ranked(problem, replace(gpu, prefers=Gpu.prefers))
    can_be_staged = all(_can_be_staged(product, gpu) for product in products)

    def suits_all(tile: Tile | StagedTile) -> bool:
        return can_be_staged if isinstance(tile, StagedTile) else all(_suits(tile, own, gpu) for own in products)

    tile = gpu.choose(name, [*filter(suits_all, ranked)])
    if isinstance(tile, StagedTile):
        instructions = staged_instruction(tile.n, first.dtype) if gpu.has_warpgroups else ""
        kernel = staging_kernel(
            tile.threads, tile.splits, tile.blocks(problem), tile.resident(problem, gpu), gpu, instructions
        )
    else:
        kernel = Kernel(tile.threads)
    kernel.left_type, blocks = first.dtype, 0
    for product in products:
        first_block = blocks
        blocks += tile_count(product.results[0], tile.rows, tile.columns // len(product.rights)) * kernel.cluster
        with kernel.when(BLOCK < blocks) if len(products) > 1 else contextlib.nullcontext():
            if isinstance(tile, StagedTile):
                staged.write_product(kernel, product, tile, gpu, first_block)
            else:
                direct.write_product(kernel, product, problem, tile, gpu, first_block)
            kernel.add(Jump.RETURN)
    return kernel.finish(name, blocks, 2 * problem.batches * problem.rows * problem.columns * problem.depth, name)


def _problem(products: Sequence[Product], gpu: Gpu) -> Problem:
    first, unit = products[0], gpu.unit_for(products[0].dtype)
    widths = tuple(own.sizes[2] * len(own.rights) for own in products)
    work = max(sum(results.formula.work for results in own.results) // len(own.rights) for own in products)
    right = first.rights[0]
    right_cost = (
        _PLAIN_COST if right.are_packed else _cost(right.source, unit) if isinstance(right.source, Matrix) else 64
    )
    sizes = *first.sizes[:2], sum(widths), first.left.sizes[2]
    costs, has_pairs = (
        (_cost(first.left, unit), work + _PLAIN_COST, right_cost),
        any(own.rights[1:] for own in products),
    )
    return Problem(*sizes, unit, *costs, widths, bool(first.norm), has_pairs)


def _cost(matrix: Matrix, unit: MatrixUnit) -> int:
    """Estimates the instructions that a lane takes to read its share of one line in one step."""
    count, testing = unit.load_width, 8 * bool(matrix.margins)
    if matrix.codes:
        return _UNPACKING_COST
    if matrix.is_plain:
        return _PLAIN_COST + testing
    loads = count // matrix.lanes_along_depth(count) if matrix.runs_along_depth else count
    return loads * (4 * len(matrix.formula.operands) + testing) + count * (matrix.formula.work + unit.conversion_cost)


@functools.lru_cache(maxsize=256)
def _ranked(problem: Problem, gpu: Gpu) -> list[Tile | StagedTile]:
    """Returns the tiles that fit, the most promising first. A network repeats the same few problems."""
    found: list[Tile | StagedTile] = [*tiles.candidates(problem, gpu)]
    if problem.unit is not FLOAT_UNITS and not gpu.is_amd:
        found += staged_tiles.candidates(problem, gpu)
    return sorted(found, key=lambda tile: tile.cycles(problem, gpu))


def _can_be_staged(product: Product, gpu: Gpu) -> bool:
    # A convolution of few channels reads its windows in short rows, which an H200 loads directly in a third less time.
    if gpu.has_warpgroups and product.left.is_in_short_pieces:
        return False
    # Each thread copies a fragment along the depth, which is slow unless neighbouring threads' are adjacent.
    return not product.end and all(
        own.are_packed or (isinstance(own.source, Matrix) and own.source.runs_along_depth) for own in product.rights
    )


def _suits(tile: Tile, product: Product, gpu: Gpu) -> bool:
    n, rest = divmod(tile.n, len(product.rights))
    for own in product.rights:
        if gpu.is_amd and product.dtype == HALF and isinstance(own.source, Weights):
            return n == (own.source.panel_width or n)
        if rest or (not own.are_in_panels and any(size % (FRAGMENT * n) for size in own[1:])):
            return False
    return True

"""The passes that every back end's graph has been through."""

import functools
from collections.abc import Callable

from ..formats.precision import Halves
from .ir.graph import Graph
from .ir.loops import in_loops_too
from .passes.boundary import set_boundary
from .passes.fold_scales import fold_scales
from .passes.halves import narrow_products, widen_halves
from .passes.keep_levels import keep_levels
from .passes.long_products import split_long_products


def passes(halves: Halves) -> list[Callable[[Graph], Graph]]:
    """An Adreno's images hold the products' operands as halves with no pass of ours."""
    widening = [] if Halves.AS_DECLARED in halves else [widen_halves]
    narrowing = [narrow_products] if Halves.AS_DECLARED | Halves.IN_PRODUCTS in halves else []
    # Where products read halves, the weights are stored as those.
    shrinking = [] if Halves.IN_PRODUCTS in halves else [keep_levels]
    inner = (*shrinking, fold_scales, split_long_products, *narrowing)
    keeping_types = (functools.partial(in_loops_too, apply) for apply in inner)
    return [set_boundary, *widening, *keeping_types]


def optimised(graph: Graph, halves: Halves) -> Graph:
    for apply in passes(halves):
        graph = apply(graph)
    return graph

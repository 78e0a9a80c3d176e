"""The passes that every back end's graph has been through."""

from collections.abc import Callable

from .ir.graph import Graph
from .passes.boundary import set_boundary
from .passes.fold_scales import fold_scales
from .passes.halves import round_natively, widen_halves
from .passes.long_products import split_long_products


def passes(*, keeps_halves: bool) -> list[Callable[[Graph], Graph]]:
    return [set_boundary, round_natively if keeps_halves else widen_halves, fold_scales, split_long_products]


def optimised(graph: Graph, *, keeps_halves: bool) -> Graph:
    for apply in passes(keeps_halves=keeps_halves):
        graph = apply(graph)
    return graph

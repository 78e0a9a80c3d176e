"""Runs passes, and lists those that every back end's graph goes through first."""

import functools
from collections.abc import Callable, Iterable

from ..formats.precision import Halves
from . import dumping
from .ir.dtypes import BFLOAT
from .ir.graph import Graph
from .ir.loops import in_loops_too
from .passes.boundary import set_boundary
from .passes.fold_scales import fold_scales
from .passes.halves import keep_in_float, narrow_products, widen_halves
from .passes.keep_encoded import keep_encoded
from .passes.keep_levels import keep_levels
from .passes.long_products import split_long_products
from .passes.merge_repeats import merge_repeats
from .passes.precompute_iterations import precompute_iterations
from .passes.skip_unread_rows import skip_unread_rows

Pass = Callable[[Graph], Graph]  # a named function, or a `functools.partial` of one


def run(listed: Iterable[Pass], graph: Graph) -> Graph:
    for apply in listed:
        graph = apply(graph)
        dumping.graph(getattr(apply, "__name__", None) or apply.func.__name__, graph)  # type: ignore[attr-defined]
    return graph


def passes(halves: Halves, in_bfloat16: frozenset[str] = frozenset()) -> list[Pass]:
    """Lists the common passes. An Adreno needs none to narrow its products' operands, since its images hold halves."""
    widening = [] if Halves.AS_DECLARED in halves else [widen_halves]
    narrowing: list[Pass] = [narrow_products] if Halves.AS_DECLARED | Halves.IN_PRODUCTS in halves else []
    if Halves.AS_BFLOATS in halves and in_bfloat16:
        narrowing = [functools.wraps(narrow_products)(lambda graph: narrow_products(graph, BFLOAT, in_bfloat16))]
    # Where products read halves, the weights are stored as those.
    shrinking = [] if Halves.IN_PRODUCTS in halves else [keep_levels]
    saving_work = (precompute_iterations, merge_repeats, skip_unread_rows)
    inner = (*saving_work, *shrinking, fold_scales, split_long_products, *narrowing)
    keeping_types = (functools.wraps(apply)(functools.partial(in_loops_too, apply)) for apply in inner)
    return [set_boundary, *widening, keep_encoded, *keeping_types]


def optimised(
    graph: Graph, halves: Halves, kept_in_float: frozenset[str] = frozenset(), in_bfloat16: frozenset[str] = frozenset()
) -> Graph:
    """The products of the ONNX nodes in `kept_in_float` read float32, even where the others read halves.

    `in_bfloat16` names the nodes that the model declares so.
    """
    dumping.graph("imported", graph)
    keeping: list[Pass] = [functools.partial(keep_in_float, nodes=kept_in_float)] if kept_in_float else []
    return run([*keeping, *passes(halves, in_bfloat16)], graph)

"""The GPU back end: every kernel is C over a small prelude, specialised by shape and by the size of the GPU."""

from collections.abc import Sequence
from functools import partial

from ...compiler import pipeline
from ...compiler.ir.dtypes import HALF, INT8
from ...compiler.ir.encoded import EncodedMatMul
from ...compiler.ir.graph import Graph
from ...compiler.ir.loops import computed_in_loops_too, in_loops_too, loops_in
from ...compiler.passes.find_attention import find_attention
from ...compiler.passes.fold_norms import fold_norms
from ...compiler.passes.fuse import fuse
from ...compiler.passes.halves import narrow_before_loops
from ...compiler.passes.integer_products import Dot, integer_products
from ...compiler.passes.merge_repeats import merge_repeats
from ...compiler.passes.pads import dissolve_pads
from ...compiler.passes.pictures import spell_out_pictures
from ...compiler.passes.share_weights import share_weights
from ...compiler.passes.short_quantisers import shorten_quantisers
from ...compiler.passes.sink_views import sink_views
from ...compiler.passes.skip_padding import skip_padding
from ...compiler.passes.skip_untaken import skip_untaken
from ...compiler.passes.small_tables import gather_small_weights
from ...compiler.passes.split_rotations import split_rotations
from ...compiler.passes.tabulate import tabulate
from ...compiler.passes.unroll import run_every_iteration
from ...compiler.plan import memory
from ...compiler.plan.panels import Panels
from ...formats.manifest import Interface
from ...program import Program
from . import planner
from .attention_tiles import DEEPEST_HEAD
from .codes import FragmentPanels
from .gpu import Gpu
from .opencl.gpu import OpenClGpu
from .packing import GpuPacking
from .rows import LONGEST_FUSED_ROW

_FOR_BYTES: list[pipeline.Pass] = [
    partial(tabulate, wanted=None, cost_of_look_up=24),
    partial(integer_products, dot=Dot(INT8, group=1, is_of_tensor_cores=True), is_worth_winograd=lambda *_: False),
    shorten_quantisers,
]
_FOR_TRANSFORMERS: list[pipeline.Pass] = [partial(find_attention, deepest_head=DEEPEST_HEAD), split_rotations]


def compile_graph(graph: Graph, interface: Interface, gpu: Gpu) -> Program:
    return compile_variants([graph], [interface], gpu)


def compile_variants(graphs: Sequence[Graph], interfaces: Sequence[Interface], gpu: Gpu) -> Program:
    control = skip_untaken if gpu.tests_conditions else run_every_iteration
    graphs = [pipeline.run([spell_out_pictures, control], graph) for graph in graphs]
    shared = share_weights(fold_norms(graphs) if gpu.is_nvidia else graphs, GpuPacking(gpu))
    # A table is laid out as the products' weights are, in case it is one of them.
    panels_of = FragmentPanels.for_matrix if gpu.is_nvidia and any(map(_unpacks_halves, shared)) else Panels.only_one
    gathering = (gather_small_weights(graph, panels_of) for graph in shared)
    fused = (_lowered(graph, gpu, has_ranges=bool(own.variant.dimensions)) for graph, own in zip(gathering, interfaces))
    layouts = [planner.plan(graph, gpu, in_place=own.variant.in_place) for graph, own in zip(fused, interfaces)]
    return memory.placed(layouts, interfaces, in_parts=isinstance(gpu, OpenClGpu))


def _unpacks_halves(graph: Graph) -> bool:
    return any(x.made_by(EncodedMatMul) and x.operands[0].dtype == HALF for x in computed_in_loops_too(graph))


def _lowered(graph: Graph, gpu: Gpu, *, has_ranges: bool) -> Graph:
    has_bytes = any(x.levels for value in computed_in_loops_too(graph) for x in value.operands)
    for_nvidia = [*_FOR_BYTES * has_bytes, dissolve_pads, *_FOR_TRANSFORMERS]
    graph = in_loops_too(partial(pipeline.run, for_nvidia if gpu.is_nvidia else [dissolve_pads]), graph)
    if loops_in(graph):
        graph = in_loops_too(partial(pipeline.run, [narrow_before_loops, merge_repeats]), graph)
    last: list[pipeline.Pass] = [
        partial(sink_views, keeps_fills=has_ranges),
        *[skip_padding] * has_ranges,
        partial(fuse, longest_row=LONGEST_FUSED_ROW),
    ]
    return in_loops_too(partial(pipeline.run, last), graph)

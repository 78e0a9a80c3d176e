"""The CPU back end: every kernel is C, specialised by shape and by the target's vector width."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...compiler import pipeline
from ...compiler.ir.dtypes import FLOAT
from ...compiler.ir.graph import Graph, Shape
from ...compiler.ir.loops import in_loops_too, loop_of
from ...compiler.ir.primitives import Conv
from ...compiler.passes import integer_products
from ...compiler.passes.allow_winograd import allow_winograd
from ...compiler.passes.find_attention import find_attention
from ...compiler.passes.fuse import fuse
from ...compiler.passes.pictures import spell_out_pictures
from ...compiler.passes.share_weights import share_weights
from ...compiler.passes.sink_views import sink_views
from ...compiler.passes.skip_padding import has_fills, skip_padding
from ...compiler.passes.skip_untaken import skip_untaken
from ...compiler.passes.small_tables import gather_small_weights
from ...compiler.passes.tabulate import tabulate
from ...compiler.passes.ties import compared_exactly
from ...compiler.plan import memory
from ...formats.manifest import Interface
from ...program import Program
from . import attention, camera, planner, winograd
from .clang import Machine
from .encoded_gemm import panels_of
from .layout import CpuLayout
from .packing import CpuPacking
from .rows import LONGEST_FUSED_ROW


def compile_graph(graph: Graph, interface: Interface, machine: Machine) -> Program:
    return compile_variants([graph], [interface], machine)


def compile_variants(graphs: Sequence[Graph], interfaces: Sequence[Interface], machine: Machine) -> Program:
    first: list[pipeline.Pass] = [partial(spell_out_pictures, has_kernel=camera.has_kernel), skip_untaken]
    shared = share_weights([pipeline.run(first, graph) for graph in graphs], CpuPacking(machine))
    gathering = (gather_small_weights(graph, partial(panels_of, machine=machine)) for graph in shared)
    return memory.placed([_planned(graph, own, machine) for graph, own in zip(gathering, interfaces)], interfaces)


def _planned(graph: Graph, interface: Interface, machine: Machine) -> CpuLayout:
    if any(map(loop_of, compared_exactly(graph))):  # a loop's body is lowered alone, and cannot see what follows it
        machine = replace(machine, may_use_winograd=False)
    lower = partial(lowered, machine=machine, has_ranges=bool(interface.variant.dimensions))
    return planner.plan(in_loops_too(lower, graph), machine, in_place=interface.variant.in_place)


def lowered(graph: Graph, machine: Machine, *, has_ranges: bool = False) -> Graph:
    def is_worth_winograd(conv: Conv, weights: Shape, result: Shape) -> bool:
        return machine.may_use_winograd and winograd.is_worthwhile(conv, weights, result)

    byte = machine.dot.dtype if machine.dot.dtype.itemsize == 1 else None
    for_integers: list[pipeline.Pass] = [
        partial(tabulate, wanted=byte, cost_of_look_up=machine.cost_of_look_up),
        partial(integer_products.integer_products, dot=machine.dot, is_worth_winograd=is_worth_winograd),
    ]
    has_padding = has_ranges or has_fills(graph)
    for_all: list[pipeline.Pass] = [
        partial(find_attention, deepest_head=attention.DEEPEST_HEAD, dtype=FLOAT, widths=attention.HEAD_WIDTHS),
        partial(sink_views, keeps_fills=has_padding),
        partial(allow_winograd, is_worthwhile=is_worth_winograd),
        *[partial(skip_padding, has_ranges=has_ranges)] * has_padding,
        partial(fuse, longest_row=LONGEST_FUSED_ROW, has_slow_look_ups=True),
    ]
    return pipeline.run(for_integers + for_all if integer_products.has_any(graph) else for_all, graph)

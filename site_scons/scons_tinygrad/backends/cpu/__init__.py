"""The CPU back end: every kernel is C, specialised by shape and by the target's vector width."""

from dataclasses import replace

from ...compiler.ir.graph import Graph, Shape
from ...compiler.ir.loops import in_loops_too, loop_of
from ...compiler.ir.primitives import Conv
from ...compiler.passes import integer_products
from ...compiler.passes.allow_winograd import allow_winograd
from ...compiler.passes.fuse import fuse
from ...compiler.passes.pictures import spell_out_pictures
from ...compiler.passes.sink_views import sink_views
from ...compiler.passes.tabulate import tabulate
from ...compiler.passes.ties import compared_exactly
from ...compiler.plan import memory
from ...formats.manifest import Interface
from ...program import Program
from . import camera, planner, winograd
from .clang import Machine
from .rows import LONGEST_FUSED_ROW


def compile_graph(graph: Graph, interface: Interface, machine: Machine) -> Program:
    graph = spell_out_pictures(graph, camera.has_kernel)
    if any(map(loop_of, compared_exactly(graph))):  # a loop's body is lowered alone, and cannot see what follows it
        machine = replace(machine, may_use_winograd=False)
    return memory.placed(planner.plan(in_loops_too(lambda part: lowered(part, machine), graph), machine), interface)


def lowered(graph: Graph, machine: Machine) -> Graph:
    def is_worth_winograd(conv: Conv, weights: Shape, result: Shape) -> bool:
        return machine.may_use_winograd and winograd.is_worthwhile(conv, weights, result)

    if integer_products.has_any(graph):
        graph = tabulate(graph, machine.dot.dtype if machine.dot.dtype.itemsize == 1 else None, machine.cost_of_look_up)
        graph = integer_products.integer_products(graph, machine.dot, is_worth_winograd)
    return fuse(allow_winograd(sink_views(graph), is_worth_winograd), LONGEST_FUSED_ROW)

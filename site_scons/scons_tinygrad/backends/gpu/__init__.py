"""The GPU back end: every kernel is C over a small prelude, specialised by shape and by the size of the GPU."""

from functools import partial

from ...compiler import pipeline
from ...compiler.ir.graph import Graph
from ...compiler.ir.loops import in_loops_too
from ...compiler.passes.fuse import fuse
from ...compiler.passes.pads import dissolve_pads
from ...compiler.passes.pictures import spell_out_pictures
from ...compiler.passes.sink_views import sink_views
from ...compiler.plan import memory
from ...formats.manifest import Interface
from ...program import Program
from . import planner
from .gpu import Gpu
from .rows import LONGEST_FUSED_ROW

_PASSES: list[pipeline.Pass] = [dissolve_pads, sink_views, partial(fuse, longest_row=LONGEST_FUSED_ROW)]


def compile_graph(graph: Graph, interface: Interface, gpu: Gpu) -> Program:
    fused = in_loops_too(partial(pipeline.run, _PASSES), pipeline.run([spell_out_pictures], graph))
    return memory.placed(planner.plan(fused, gpu), interface)

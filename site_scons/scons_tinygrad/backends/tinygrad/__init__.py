"""The tinygrad back end: the graph as Tensor operations, from which tinygrad writes the kernels for any device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...adapter import tensors
from ...adapter.assemblers import keep_floats_in
from ...adapter.float_algebra import keep_float_arithmetic
from ...adapter.gates import keep_inner_gates
from ...adapter.remembering import simplifications
from ...compiler import pipeline
from ...compiler.ir.graph import Graph
from ...compiler.passes.halves import round_natively
from ...compiler.passes.pictures import spell_out_pictures
from ...compiler.passes.regions import spell_out_detection
from ...compiler.passes.unroll import unroll_loops
from ...formats.manifest import Device, Interface
from ...program import Program
from . import reading
from .tracing import Traced, trace
from .writer import Writer


@dataclass(frozen=True)
class Target:
    device: str
    stores_halves: bool  # plain OpenCL need not have them
    takes_offsets: bool  # whether a kernel may be given part of a buffer
    tuning_id: Callable[[Any], str | None]  # of one of tinygrad's programs


def _writer(graph: Graph, device: str, *, stores_halves: bool) -> Writer:
    keep_inner_gates()
    keep_float_arithmetic()
    keep_floats_in(tensors.renderer_of(device))
    graph = pipeline.run([spell_out_pictures, unroll_loops, spell_out_detection, round_natively], graph)
    return Writer(graph, device, stores_halves=stores_halves)


def compile_graph(graph: Graph, interface: Interface, target: Target, *, by_keyword: bool) -> tuple[Program, Traced]:
    writer = _writer(graph, target.device, stores_halves=target.stores_halves)
    flags = writer.flags | ({} if target.takes_offsets else {"NO_MEMORY_PLANNER": 1})
    with simplifications():
        traced = trace(writer.results, interface, target.device, by_keyword=by_keyword, flags=flags)
    return reading.program_of(traced, interface, target.tuning_id, writer.nodes_by_weights()), traced


def layers_of(graph: Graph, device: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """tinygrad does not say where in a JIT a tensor lies, so they are computed anew."""
    writer = _writer(graph, device, stores_halves=device != Device.CL)
    with tensors.Context(**writer.flags):
        return writer.layers({name: tensors.from_numpy(inputs[name], device) for name in graph.inputs})

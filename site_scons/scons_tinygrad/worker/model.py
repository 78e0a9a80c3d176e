"""Traces an ONNX model."""

from dataclasses import replace
from typing import Any

from ..adapter import tensors
from ..errors import Error
from ..formats.onnx_file import ModelFile
from ..job import Job
from ..verify.precision import Halves
from .cpu import linker, planner, simplify, stages
from .graph import importer, interface, source
from .graph.ir import Graph
from .session import Session
from .tensor_graph import TensorGraph
from .traced import Traced


def read(job: Job, device: str) -> tuple[Graph, Traced]:
    request = job.request
    assert request.onnx is not None
    file = ModelFile(request.onnx, job.source)
    model = source.parse(file)
    if missing := importer.unsupported_operators(model):
        raise Error(f"unsupported operators: {', '.join(missing)}. Export the model without them.")
    slices, checkpoint = source.output_slices(model), source.property_of(model, "model_checkpoint")
    graph = importer.load(model, file, request.shapes)
    if not graph.inputs:
        raise Error("the model has no inputs. Export it again.")
    state = interface.state_pairs(graph, request.state)
    inputs, outputs = interface.specs(graph, device, state)
    if request.kind == "thneed":
        inputs = tuple(replace(spec, device=device) for spec in inputs)
    return graph, Traced(inputs, outputs, state, checkpoint, slices)


def _tensor_graph(graph: Graph, session: Session, halves: Halves) -> TensorGraph:
    plain_opencl = session.device == "CL" and not session.profile.images
    return TensorGraph(
        graph,
        session.device,
        widen=halves is not Halves.AS_DECLARED,
        stores_half=not plain_opencl,
    )


def trace(graph: Graph, traced: Traced, session: Session, halves: Halves) -> Traced:
    runner, linked = _tensor_graph(graph, session, halves), {}
    if session.optimizes:
        simplify.simplify(graph)
        plan = stages.split(graph)
    else:
        plan = [stages.Stage(False, graph.nodes, [], [])]
    for index, stage in enumerate(plan):
        if stage.native:
            steps = planner.plan(graph, stage, session.clang.machine)
            linked[index] = linker.LinkedStage(f"stage_{index}", steps, stage.outputs, stage.inputs)
        else:
            runner.upload(stage.nodes)
    constant_outputs = {name: runner.constant(name) for name in graph.outputs.values() if name in graph.constants}

    def function(inputs: dict[str, Any]) -> Any:
        values = {name: value.cast(runner.dtype_of(name)) for name, value in inputs.items()} | constant_outputs
        fresh = set()
        for index, stage in enumerate(plan):
            if stage.native:
                empty = [
                    tensors.Tensor.empty(graph.shape(name), dtype=runner.dtype_of(name), device="CPU")
                    for name in stage.outputs
                ]
                # tinygrad may have folded one of its results into a constant, which has no buffer to pass.
                given = [
                    values[name] if name in fresh or name in inputs else tensors.own_copy(values[name], "CPU")
                    for name in stage.inputs
                ]
                values |= zip(stage.outputs, linked[index].call(empty, given))
                fresh.update(stage.outputs)
            else:
                runner.run(stage.nodes, values)
        results = {}
        for spec in traced.outputs:
            name = graph.outputs[spec.name]
            result = values[name].cast(tensors.dtype_for(spec.dtype))
            # An output must own its memory: it could be a view of an input, which the next call replaces.
            results[spec.name] = result if name in fresh else tensors.own_copy(result, session.device)
        return results if len(results) > 1 else results.popitem()[1]

    traced.capture(session, function, list(linked.values()), by_keyword=True)
    return traced

"""Reads what a job compiles, a model or a warp, into a Graph with its interface."""

from dataclasses import dataclass, field

from ..compiler import interface
from ..compiler.ir.graph import Graph
from ..errors import Error
from ..formats.manifest import Device, Interface, Kind
from ..formats.onnx_file import ModelFile
from ..formats.onnx_order import needed_in_order
from ..job import Job


@dataclass(frozen=True)
class Source:
    graph: Graph
    interface: Interface
    checkpoint: str | None = None
    slices: dict[str, slice] = field(default_factory=dict)


def read(job: Job) -> Source:
    request, device = job.request, job.setup.profile.device
    if request.warp:
        from ..compiler.frontend import warps

        return Source(warps.graph_of(request.warp), request.warp.interface(device))
    from ..compiler.frontend import onnx_model, onnx_schemas, onnx_source

    assert request.onnx is not None
    file = ModelFile(request.onnx, job.source)
    model = onnx_source.parse(file)
    nodes = needed_in_order(model.graph.node, [value.name for value in model.graph.output])
    if missing := onnx_schemas.unsupported_operators(model, nodes):
        raise Error(f"unsupported operators: {', '.join(missing)}. Export the model without them.")
    slices, checkpoint = onnx_source.output_slices(model), onnx_source.property_of(model, "model_checkpoint")
    imported, is_thneed = onnx_model.load(model, file, request.shapes), request.kind is Kind.THNEED
    found = interface.of_model(
        imported.graph, imported.index_limits, request.state, device, device if is_thneed else Device.NPY
    )
    if is_thneed and found != found.without_empty():
        raise Error("one of its inputs or outputs is empty, which a thneed cannot say. Export the model without it.")
    return Source(imported.graph, found, checkpoint, slices)

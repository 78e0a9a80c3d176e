"""openpilot's metadata dict."""

import pickle

from ..formats.onnx_file import ModelFile
from ..job import Job
from .graph import importer, source


def run(job: Job) -> None:
    request = job.request
    assert request.onnx is not None
    file = ModelFile(request.onnx, job.source)
    model = source.parse(file)
    slices, inputs = source.output_slices(model), source.input_types(model, request.shapes)
    declared = {value.name: value.type.tensor_type for value in model.graph.output}
    outputs = {name: tuple(dim.dim_value for dim in tensor.shape.dim) for name, tensor in declared.items()}
    if request.shapes or not all(
        tensor.HasField("shape") and min(outputs[name], default=1) > 0 for name, tensor in declared.items()
    ):
        graph = importer.load(model, file, request.shapes)
        outputs = {name: graph.shape(tensor) for name, tensor in graph.outputs.items()}
    metadata = {
        "model_checkpoint": source.property_of(model, "model_checkpoint"),
        "output_slices": slices,
        "input_shapes": {name: found.shape for name, found in inputs.items()},
        "output_shapes": outputs,
    }
    job.output.write_bytes(pickle.dumps(metadata, protocol=4))

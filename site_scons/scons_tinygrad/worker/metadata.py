"""openpilot's metadata dict."""

import pickle

from ..compiler.frontend import onnx_source
from ..formats.onnx_file import ModelFile
from ..job import Job


def run(job: Job) -> None:
    request = job.request
    assert request.onnx is not None
    file = ModelFile(request.onnx, job.source)
    model = onnx_source.parse(file)
    slices, inputs = onnx_source.output_slices(model), onnx_source.input_values(model, request.shapes)
    declared = {value.name: value.type.tensor_type for value in model.graph.output}
    outputs = {name: tuple(dim.dim_value for dim in tensor.shape.dim) for name, tensor in declared.items()}
    if request.shapes or not all(
        tensor.HasField("shape") and min(outputs[name], default=1) > 0 for name, tensor in declared.items()
    ):
        from ..compiler.frontend import onnx_model

        outputs = {
            name: value.shape for name, value in onnx_model.load(model, file, request.shapes).graph.outputs.items()
        }
    metadata = {
        "model_checkpoint": onnx_source.property_of(model, "model_checkpoint"),
        "output_slices": slices,
        "input_shapes": {name: found.shape for name, found in inputs.items()},
        "output_shapes": outputs,
    }
    job.output.write_bytes(pickle.dumps(metadata, protocol=4))

"""openpilot's metadata dict."""

import pickle

from ..job import Job
from . import source
from .board import Board


def run(job: Job, board: Board) -> None:
    model = source.open_model(job)
    slices, inputs = model.slices(), model.inputs()
    declared = {value.name: value.type.tensor_type for value in model.proto.graph.output}
    outputs = {name: tuple(dim.dim_value for dim in tensor.shape.dim) for name, tensor in declared.items()}
    if job.request.shapes or not all(
        tensor.HasField("shape") and min(outputs[name], default=1) > 0 for name, tensor in declared.items()
    ):
        with source.suggesting_cuts(job):
            found = model.imported().graph.outputs
        outputs = {name: found[name].shape for name in declared}
    metadata = {
        "model_checkpoint": model.properties.get("model_checkpoint"),
        "output_slices": slices,
        "input_shapes": {name: found.shape for name, found in inputs.items()},
        "output_shapes": outputs,
    }
    job.output.write_bytes(pickle.dumps(metadata, protocol=4))

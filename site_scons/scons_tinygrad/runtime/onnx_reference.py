"""onnxruntime, as the reference for a model. It is imported only here, and `load` never needs it."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..artifact import onnx_file
from ..errors import Error, first_line

_NUMPY_TYPES = {"float": "float32", "double": "float64"}
_FATAL_ONLY = 4


class Unavailable(Error):
    """There is no onnxruntime, or it cannot run this model or these inputs."""


class OnnxReference:
    def __init__(self, path: Path) -> None:
        locations = onnx_file.scan(path)["external_data"]
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a build should call nobody
        try:
            import onnxruntime
        except ImportError:
            raise Unavailable("onnxruntime is not installed") from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        self._external = [np.memmap(onnx_file.external_path(path, location), mode="r") for location in locations]
        try:
            if locations:
                options.add_external_initializers_from_files_in_memory(
                    locations, self._external, [len(data) for data in self._external]
                )
            self._session = onnxruntime.InferenceSession(onnx_file.read(path), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise Unavailable(f"onnxruntime cannot load the model ({first_line(error)})") from None
        self.inputs = {
            value.name: value.type.removeprefix("tensor(").rstrip(")") for value in self._session.get_inputs()
        }
        self.shapes = {value.name: value.shape for value in self._session.get_inputs()}
        self.outputs = [value.name for value in self._session.get_outputs()]

    def _shaped(self, name: str, array: np.ndarray) -> np.ndarray:
        """A thneed from another tool takes flat inputs."""
        shape = self.shapes[name]
        return (
            array.reshape([size if isinstance(size, int) else 1 for size in shape])
            if array.ndim == 1 < len(shape)
            else array
        )

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            feed = {
                name: self._shaped(name, inputs[name]).astype(_NUMPY_TYPES.get(kind, kind))
                for name, kind in self.inputs.items()
            }
            results = self._session.run(self.outputs, feed)
        except Exception as error:
            raise Unavailable(f"onnxruntime cannot run the model ({first_line(error)})") from None
        return {
            name: array.astype(np.float32) if array.dtype.kind == "f" else array
            for name, array in zip(self.outputs, results)
        }

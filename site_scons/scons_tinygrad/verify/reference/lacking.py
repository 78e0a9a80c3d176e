"""Puts standard nodes in the place of the operators that no engine runs as an artifact does."""

import onnx

from ...formats.onnx_order import opset_of
from . import editing, types
from .draws import Draws, Streams
from .gpu_layers import GpuLayers
from .tensorrt import EfficientNms

_SPELLINGS = (Streams, GpuLayers, EfficientNms, Draws)  # each may need the types that the earlier ones reveal


def spelled_out(model: onnx.ModelProto) -> onnx.ModelProto:
    """Takes a model whose types are inferred, and returns one."""
    opset = opset_of(model)
    for spelling in _SPELLINGS:
        if any(node.op_type in spelling.operators for node in editing.all_nodes(model.graph)):
            spelling(opset).apply(model.graph)
            model = onnx.shape_inference.infer_shapes(model)
            types.complete(model)
    return model

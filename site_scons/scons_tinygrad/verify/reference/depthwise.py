"""Has onnxruntime run depthwise convolutions on blocks of channels, as it does when its optimiser is on.

Its plain kernel takes over half of a mobile network's time. The exact run and the trials both get the fast one, so a
fault in that could refuse a right artifact, but not widen a limit.
"""

import functools

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from . import editing, engines

_DOMAIN, _MARK = "com.microsoft.nchwc", "scons-tinygrad/depthwise"
_CHANNELS_AT_ONCE = 4  # that it reorders


def mark(graph: onnx.GraphProto, varying: set[str]) -> None:
    """While the graph still has the shapes of their weights."""
    declared = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info)}
    weights = {name: (own.elem_type, [dim.dim_value for dim in own.shape.dim]) for name, own in declared.items()}
    weights |= {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in graph.initializer}
    for node in (node for node in graph.node if (node.domain, node.op_type) == ("", "Conv")):
        kind, shape = weights.get(node.input[1], (0, []))
        is_float32 = kind in (TensorProto.FLOAT, TensorProto.FLOAT16) and node.output[0] in varying
        groups = _groups_of(node)
        if is_float32 and len(shape) == 4 and shape[:2] == [groups, 1] and groups % _CHANNELS_AT_ONCE == 0:
            node.doc_string = _MARK


def put_in_blocks(model: onnx.ModelProto) -> None:
    if any(node.doc_string == _MARK for node in model.graph.node) and _block_size():
        _InBlocks().apply(model.graph)
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))


def _groups_of(node: NodeProto) -> int:
    return next((item.i for item in node.attribute if item.name == "group"), 1)


@functools.cache
def _block_size() -> int:
    """0 on a CPU for which it has no such kernels."""
    given, blocked = helper.make_tensor_value_info("x", TensorProto.FLOAT, None), onnx.ValueInfoProto(name="y")
    graph = helper.make_graph(
        [helper.make_node("ReorderInput", ["x"], ["y"], domain=_DOMAIN)], "block", [given], [blocked]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(_DOMAIN, 1)], ir_version=7)
    try:
        session = engines.open_session(engines.ONNXRUNTIME, model)
        return session({"x": np.zeros((1, _CHANNELS_AT_ONCE, 1, 1), np.float32)})["y"].size
    except engines.Unavailable:
        return 0


class _InBlocks(editing.Rewrite):
    def rewrite(self, node: NodeProto) -> None:
        if node.doc_string != _MARK:
            self.keep(node)
            return
        image, filters, *biases = filter(None, node.input)
        # As the channels of a picture, weights are padded and reordered just as the kernel wants them.
        operands = [
            self._blocked(image),
            self._swapped(self._blocked(self._swapped(filters))),
            *(self._reshaped(self._blocked(self._reshaped(bias, [1, -1, 1, 1])), [-1]) for bias in biases),
        ]
        channels, settings = _groups_of(node), {item.name: helper.get_attribute_value(item) for item in node.attribute}
        settings["group"] = channels + -channels % _block_size()
        result = self.emit("Conv", *operands, domain=_DOMAIN, **settings)
        self.emit("ReorderOutput", result, into=node.output[0], domain=_DOMAIN, channels=channels)

    def _blocked(self, name: str) -> str:
        return self.emit("ReorderInput", name, domain=_DOMAIN)

    def _swapped(self, name: str) -> str:
        return self.emit("Transpose", name, perm=[1, 0, 2, 3])

    def _reshaped(self, name: str, shape: list[int]) -> str:
        return self.emit("Reshape", name, self.constant(shape, TensorProto.INT64))

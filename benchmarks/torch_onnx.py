"""Runs an ONNX model with PyTorch's own functions, in halves, for the models that have no PyTorch source."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional


def _conv(x, weights, bias=None, *, strides=1, pads=(0, 0), dilations=1, group=1, **_):
    return functional.conv2d(x, weights, bias, strides, pads[:2], dilations, group)


def _slice(x, starts, ends, axes, steps):
    cuts = dict(zip(axes, map(slice, starts, ends, steps)))
    return x[tuple(cuts.get(axis, slice(None)) for axis in range(max(axes) + 1))]


OPERATORS = {
    "Add": torch.add,
    "Cast": lambda x, to: x.half(),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "Div": torch.div,
    "Flatten": lambda x: x.flatten(1),
    "Gather": lambda x, index, axis: x.select(axis, index),
    "Gelu": functional.gelu,
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "Identity": lambda x: x,
    "LayerNormalization": lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
    "MatMul": torch.matmul,
    "MaxPool": lambda x, kernel_shape, strides, pads, **_: functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
    "Mul": torch.mul,
    "Relu": torch.relu,
    "Reshape": torch.reshape,
    "Resize": lambda x, _, scales, **__: functional.interpolate(x, scale_factor=scales[2:]),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x: x.softmax(-1),
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
}


def network(path):
    """The module, and seeded inputs by name."""
    graph, root, traced = onnx.load(path).graph, torch.nn.Module(), torch.fx.Graph()
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    arrays |= {n.output[0]: numpy_helper.to_array(n.attribute[0].t) for n in graph.node if n.op_type == "Constant"}
    values = {value.name: traced.placeholder(f"x{place}") for place, value in enumerate(graph.input)}

    tracer = torch.fx.proxy.GraphAppendingTracer(traced)

    def operand(name, node):
        if name not in arrays:
            return values.get(name)
        if arrays[name].dtype.kind != "f" or node.op_type == "Resize":
            return arrays[name].tolist()
        root.register_parameter(
            own := f"w{len(root._parameters)}", torch.nn.Parameter(torch.tensor(arrays[name]).half())
        )
        return traced.get_attr(own)

    for node in (node for node in graph.node if node.op_type != "Constant"):
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        operands = tuple(operand(name, node) for name in node.input)
        proxies = torch.fx.node.map_arg(operands, tracer.proxy)
        values[node.output[0]] = OPERATORS[node.op_type](*proxies, **attributes).node
    traced.output(values[graph.output[0].name])
    return torch.fx.GraphModule(root, traced), {value.name: _sample(value.type.tensor_type) for value in graph.input}


def _sample(declared):
    shape, random = [side.dim_value for side in declared.shape.dim], np.random.default_rng(0)
    if declared.elem_type == onnx.TensorProto.UINT8:
        return torch.tensor(random.integers(0, 256, shape, np.uint8))
    return torch.tensor(random.uniform(0, 255, shape) if len(shape) == 4 else random.normal(size=shape)).half()

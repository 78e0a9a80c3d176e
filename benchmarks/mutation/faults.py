"""The faults, as edits of an ONNX model."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Clip", "Erf", "Selu", "LeakyRelu")


def setting(node, name, default):
    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)


@dataclass
class Layer:
    """A node with constant weights as its second input."""

    place: int
    shape: tuple
    dtype: np.dtype
    rows: int  # the weights' axis that makes the channels
    bias: tuple | None  # the place of the node that takes it, and its position there


class Mutant:
    def __init__(self, model, seed):
        self.model, self.choose = copy.deepcopy(model), random.Random(seed)
        self.nodes = list(self.model.graph.node)
        self.before = {}  # new nodes, by the place of the node that they go in front of
        self.constants = {tensor.name: (tuple(tensor.dims), tensor.data_type) for tensor in model.graph.initializer}
        for node in self.nodes:
            if node.op_type == "Constant":
                self.constants[node.output[0]] = tuple(node.attribute[0].t.dims), node.attribute[0].t.data_type
            elif node.op_type == "DequantizeLinear" and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]][0], onnx.TensorProto.FLOAT

    def layers(self):
        for place, node in enumerate(self.nodes):
            rows = {"Conv": 0, "ConvTranspose": 1, "LSTM": 1, "MatMul": 1, "Gemm": 1 - setting(node, "transB", 0)}
            if node.op_type in rows and node.input[1] in self.constants:
                shape, kind = self.constants[node.input[1]]
                dtype = helper.tensor_dtype_to_np_dtype(kind)
                yield Layer(place, shape, dtype, rows[node.op_type], self._bias(place))

    def _bias(self, place):
        node = self.nodes[place]
        position = 3 if node.op_type == "LSTM" else 2
        if any(node.input[position : position + 1]):
            return place, position
        for later, reader in enumerate(self.nodes):
            if node.output[0] in reader.input and reader.op_type == "BatchNormalization":
                return later, 2
            if node.output[0] in reader.input and reader.op_type == "Add":
                other = int(reader.input[0] == node.output[0])
                return (later, other) if reader.input[other] in self.constants else None
        return None

    def pass_through(self, place, position, op, *constants, **attributes):
        """Puts a node in front of one input of another."""
        name = f"fault/{place}/{position}"
        names = [f"{name}/{number}" for number in range(len(constants))]
        added = [
            helper.make_node("Constant", [], [label], value=numpy_helper.from_array(value))
            for label, value in zip(names, constants)
        ]
        added.append(helper.make_node(op, [self.nodes[place].input[position], *names], [name], **attributes))
        self.before.setdefault(place, []).extend(added)
        self.nodes[place].input[position] = name

    def own_bias(self, layer):
        """Whether it has one number for each channel, in the layer's own node."""
        return layer.bias == (layer.place, 2) and len(self.constants[self.nodes[layer.place].input[2]][0]) == 1

    def scale_row(self, layer, factor, *, with_bias):
        factors = np.ones(layer.shape[layer.rows], layer.dtype)
        factors[self.choose.randrange(len(factors))] = factor
        if with_bias and self.own_bias(layer):
            self.pass_through(layer.place, 2, "Mul", factors)
        self.pass_through(layer.place, 1, "Mul", factors.reshape(-1, *[1] * (len(layer.shape) - layer.rows - 1)))

    def finished(self):
        nodes = [item for place, node in enumerate(self.nodes) for item in (*self.before.get(place, ()), node)]
        self.model.graph.ClearField("node")
        self.model.graph.node.extend(nodes)
        return self.model


def zeroed_channel(mutant):
    mutant.scale_row(mutant.choose.choice(list(mutant.layers())), 0, with_bias=True)


def row_off_by_5_percent(mutant):
    mutant.scale_row(mutant.choose.choice(list(mutant.layers())), 1.05, with_bias=False)


def swapped_channels(mutant):
    layer = mutant.choose.choice([layer for layer in mutant.layers() if layer.shape[layer.rows] > 1])
    order = np.arange(layer.shape[layer.rows])
    pair = mutant.choose.sample(range(len(order)), 2)
    order[pair] = order[pair[::-1]]
    if mutant.own_bias(layer):
        mutant.pass_through(layer.place, 2, "Gather", order)
    mutant.pass_through(layer.place, 1, "Gather", order, axis=layer.rows)


def dropped_bias(mutant):
    layer = mutant.choose.choice([layer for layer in mutant.layers() if layer.bias])
    mutant.pass_through(*layer.bias, "Mul", np.zeros((), layer.dtype))


def dropped_activation(mutant):
    node = mutant.choose.choice([node for node in mutant.nodes if node.op_type in ACTIVATIONS])
    node.op_type = "Identity"
    del node.input[1:], node.attribute[:]


def wrong_edge(mutant):
    """One of a convolution's four edges repeats its last pixels, where it should have zeros."""
    places = [place for place, node in enumerate(mutant.nodes) if node.op_type == "Conv"]
    place = mutant.choose.choice([place for place in places if any(setting(mutant.nodes[place], "pads", ()))])
    pads = next(item.ints for item in mutant.nodes[place].attribute if item.name == "pads")
    edge = mutant.choose.choice([edge for edge, width in enumerate(pads) if width])
    widths = np.zeros((2, 4), np.int64)
    widths[edge // 2, 2 + edge % 2], pads[edge] = pads[edge], 0
    if next(entry.version for entry in mutant.model.opset_import if not entry.domain) >= 11:
        mutant.pass_through(place, 0, "Pad", widths.reshape(-1), mode="edge")
    else:
        mutant.pass_through(place, 0, "Pad", pads=widths.reshape(-1).tolist(), mode="edge")


KINDS = (zeroed_channel, swapped_channels, dropped_bias, dropped_activation, row_off_by_5_percent, wrong_edge)


def mutated(model, kind, seed):
    """None if the model has no place for such a fault."""
    mutant = Mutant(model, seed)
    try:
        kind(mutant)
    except IndexError:
        return None
    return mutant.finished()


class Stale:
    """A model one of whose outputs has, in one channel, what the call before gave."""

    def __init__(self, model, name, place):
        self.model, self.name, self.place, self.last = model, name, place, 0
        self.tensors = model.tensors

    def __call__(self, inputs):
        outputs = self.model(inputs)
        output = outputs[self.name] = outputs[self.name].copy()
        output[self.place], self.last = self.last, output[self.place].copy()
        return outputs

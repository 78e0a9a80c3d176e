"""The ranges outside which a tensor's values have no one right result, so that a seeded sample shows nothing."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, helper

from . import quantised_lstm
from .editing import FLOATS

_SAFELY_HALF = 49152  # three quarters of the largest half
_TINY_HALF, _TINY_FLOAT = 1e-6, 1e-30
_STEEP_AT_ZERO = ("Log", "Reciprocal", "Div")
_RECURRENT_OPERANDS = (2, 5, 6)  # the recurrence's weights, and the first states
_LARGEST_RECURRENT = 64
_LARGEST_MASK = 64


@dataclass(frozen=True)
class Range:
    tensor: str
    low: float
    high: float
    trouble: str
    of_sizes: bool = False  # it bounds the elements' absolute values

    def excludes(self, value: float) -> bool:
        """An infinity is a mask's, which a half holds too."""
        return math.isfinite(value) and not self.low < value < self.high


def of_half(name: str) -> Range:
    return Range(name, -_SAFELY_HALF, _SAFELY_HALF, f"tensor {name!r} overflows fp16")


def of_operands(graph: GraphProto, types: Mapping[str, int], varying: set[str], halved: set[str]) -> Iterator[Range]:
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in varying and types.get(node.input[0]) in FLOATS:
            # ONNX leaves the cast of a float that does not fit undefined.
            dtype = helper.tensor_dtype_to_np_dtype(helper.get_node_attr_value(node, "to"))
            if dtype.kind in "iu":
                trouble = f"tensor {node.input[0]!r} does not fit the {dtype} that it is cast to"
                yield Range(node.input[0], np.iinfo(dtype).min - 1, np.iinfo(dtype).max + 1, trouble)
        elif node.op_type in _STEEP_AT_ZERO and node.input[-1] in varying and types.get(node.input[-1]) in FLOATS:
            # Engines differ in what they flush to zero, and these operators make that the difference from infinity.
            name = node.input[-1]
            tiniest, precision = (_TINY_HALF, "fp16") if name in halved else (_TINY_FLOAT, "fp32")
            yield Range(name, tiniest, math.inf, f"tensor {name!r} underflows {precision}", of_sizes=True)
        elif node.op_type == "DeformConv" and node.input[0] in halved:
            # Inside the node, each pixel times its mask is stored as a half.
            for name in varying.intersection(node.input[4:]):
                yield Range(name, -_LARGEST_MASK, _LARGEST_MASK, f"tensor {name!r} is too large a mask for fp16")
        elif node.op_type in ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM") or node.doc_string == quantised_lstm.MARK:
            # These multiply the error of onnxruntime's own gates, inside the node, where no noise can be put.
            places = (0, 1) if node.op_type == "Scan" else _RECURRENT_OPERANDS
            operands = (name for place, name in enumerate(node.input) if place in places)
            for name in (name for name in operands if name in varying):
                trouble = f"tensor {name!r} is too large for a recurrent layer's reference"
                yield Range(name, -_LARGEST_RECURRENT, _LARGEST_RECURRENT, trouble)

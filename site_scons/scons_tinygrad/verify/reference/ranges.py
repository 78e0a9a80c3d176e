"""The ranges outside which a tensor's values have no one right result, so that a seeded sample shows nothing."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, helper

from .editing import FLOATS

_SAFELY_HALF = 49152  # three quarters of the largest half
_RECURRENT_OPERANDS = (2, 5, 6)  # the recurrence's weights, and the first states
_LARGEST_RECURRENT = 64


@dataclass(frozen=True)
class Range:
    tensor: str
    low: float
    high: float
    trouble: str

    def excludes(self, value: float) -> bool:
        """An infinity is a mask's, which a half holds too."""
        return math.isfinite(value) and not self.low < value < self.high


def of_half(name: str) -> Range:
    return Range(name, -_SAFELY_HALF, _SAFELY_HALF, f"tensor {name!r} overflows fp16")


def of_operands(graph: GraphProto, types: Mapping[str, int], varying: set[str]) -> Iterator[Range]:
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in varying and types.get(node.input[0]) in FLOATS:
            # ONNX leaves the cast of a float that does not fit undefined.
            dtype = helper.tensor_dtype_to_np_dtype(helper.get_node_attr_value(node, "to"))
            if dtype.kind in "iu":
                trouble = f"tensor {node.input[0]!r} does not fit the {dtype} that it is cast to"
                yield Range(node.input[0], np.iinfo(dtype).min - 1, np.iinfo(dtype).max + 1, trouble)
        elif node.op_type in ("LSTM", "GRU", "RNN"):
            # These multiply the error of onnxruntime's own gates, inside the node, where no noise can be put.
            operands = (name for place, name in enumerate(node.input) if place in _RECURRENT_OPERANDS)
            for name in (name for name in operands if name in varying):
                trouble = f"tensor {name!r} is too large for a recurrent layer's reference"
                yield Range(name, -_LARGEST_RECURRENT, _LARGEST_RECURRENT, trouble)

"""Spells out `auto_pad` where onnxruntime departs from ONNX.

onnxruntime leaves dilations out of the margins. Where a stride passes over the end of the image, it makes the margins
negative, and so skips the start.
"""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from .editing import FLOATS, Rewrite

# For each operator, the places of its weights and of its image's zero point, if it has them.
_WINDOWS = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool", "NhwcMaxPool", "QLinearAveragePool"), (None, None)),
    **dict.fromkeys(("Conv", "FusedConv"), (1, None)),
    "ConvInteger": (1, 2),
    "QLinearConv": (3, 2),
}
_SHORTEST_SKIPPING_STRIDE = 3  # a margin of -1 all goes after the image, where it does no harm
_OPSET_WHERE_PAD_TAKES_INPUTS = 11


class SamePadding(Rewrite):
    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def rewrite(self, node: NodeProto) -> None:
        settings = self._settings_if_wrong(node)
        if not settings:
            self.keep(node)
        elif max(settings.get("dilations", [1])) == 1:
            # Without the end that no window reads, the margins are not negative, and onnxruntime's are right.
            needed = self._needed(node, settings)
            nothing = self.emit("Sub", needed, needed)
            node.input[0] = self._padded(node, node.input[0], settings, nothing, self._signed(needed, "Less"))
            self.keep(node)
        else:
            self._with_margins(node, settings)

    def _settings_if_wrong(self, node: NodeProto) -> dict[str, Any]:
        if node.op_type not in _WINDOWS or any(node.output[1:]) or self._opset < _OPSET_WHERE_PAD_TAKES_INPUTS:
            return {}
        settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        strides, dilations = settings.get("strides") or [1], settings.get("dilations") or [1]
        is_wrong = max(strides) >= _SHORTEST_SKIPPING_STRIDE or max(dilations) > 1
        is_same = settings.get("auto_pad", b"").startswith(b"SAME") and self.types.get(node.input[0])
        ones = [1] * max(len(strides), len(dilations))
        return {"strides": ones, "dilations": ones} | settings if is_wrong and is_same else {}

    def _with_margins(self, node: NodeProto, settings: dict[str, Any]) -> None:
        total, is_lower = self._signed(self._needed(node, settings), "Greater"), settings["auto_pad"] == b"SAME_LOWER"
        before = self.emit("Div", self.emit("Add", total, self._integers([is_lower])), self._integers([2]))
        margins, image = (before, self.emit("Sub", total, before)), node.input[0]
        next(item for item in node.attribute if item.name == "auto_pad").s = b"VALID"
        node.input[0] = self._padded(node, image, settings, *margins)
        if node.op_type != "AveragePool" or settings.get("count_include_pad"):
            self.keep(node)
            return
        kind, counting = self.types[image], NodeProto()
        counting.CopyFrom(node)
        ones = self.declare(self.emit("Expand", self._number(1, kind), self.emit("Shape", image)), kind)
        counting.input[0], counting.output[0] = self._padded(node, ones, settings, *margins), self.fresh_name()
        result, node.output[0] = node.output[0], self.declare(self.fresh_name(), kind)
        self.keep(node)
        self.keep(counting)
        self.emit("Div", node.output[0], self.declare(counting.output[0], kind), into=result)

    def _needed(self, node: NodeProto, settings: dict[str, Any]) -> str:
        """How far the last window reaches past the image along each side, if the first starts at its start."""
        count, weights, one = len(settings["strides"]), _WINDOWS[node.op_type][0], self._integers([1])
        sides = self._sides(node.input[0], 1 if _has_channels_last(node, settings) else 2, count)
        size = self._sides(node.input[weights], 2, count) if weights else self._integers(settings["kernel_shape"])
        reach = self.emit("Mul", self.emit("Sub", size, one), self._integers(settings["dilations"]))
        after_last_start = self.emit("Mod", self.emit("Sub", sides, one), self._integers(settings["strides"]))
        return self.emit("Sub", reach, after_last_start)

    def _sides(self, tensor: str, first: int, count: int) -> str:
        return self.emit("Gather", self.emit("Shape", tensor), self._integers(list(range(first, first + count))))

    def _signed(self, numbers: str, comparison: str) -> str:
        """Those that compare so with zero. The others become zero."""
        zero = self._integers([0])
        return self.emit("Where", self.emit(comparison, numbers, zero), numbers, zero)

    def _padded(self, node: NodeProto, image: str, settings: dict[str, Any], before: str, after: str) -> str:
        none = self._integers([0])
        lists = [
            [none, margins, none] if _has_channels_last(node, settings) else [none, none, margins]
            for margins in (before, after)
        ]
        pads = self.emit("Concat", *lists[0], *lists[1], axis=0)
        return self.declare(self.emit("Pad", image, pads, self._fill(node, self.types[image])), self.types[image])

    def _fill(self, node: NodeProto, kind: int) -> str:
        if (place := _WINDOWS[node.op_type][1]) and any(node.input[place : place + 1]):
            return node.input[place]
        if "MaxPool" not in node.op_type:
            return self._number(0, kind)
        return self._number(-np.inf if kind in FLOATS else np.iinfo(helper.tensor_dtype_to_np_dtype(kind)).min, kind)

    def _number(self, value: float, kind: int) -> str:
        return self.declare(self.constant(value, kind), kind)

    def _integers(self, values: list[int]) -> str:
        return self.constant(values, TensorProto.INT64)


def _has_channels_last(node: NodeProto, settings: dict[str, Any]) -> bool:
    return node.op_type == "NhwcMaxPool" or bool(settings.get("channels_last"))

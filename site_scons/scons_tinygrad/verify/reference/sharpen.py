"""Rewrites that keep a model's meaning, and take the engine's own shortcuts out of its results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ...formats.onnx_cut import SELECTORS
from ...formats.onnx_order import name_of
from . import editing, operators
from .editing import FLOATS, HALVES, Rewrite
from .quantised_lstm import QuantisedLstm
from .same_padding import SamePadding

# The places of each 8-bit operand and its zero point, then that of the result's zero point.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (((0, 2), (3, 5)), 7)),
    "QGemm": (((0, 2), (3, 5)), 8),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (((0, 2), (1, 3)), None)),
    "MatMulIntegerToFloat": (((0, 4), (1, 5)), None),
    "DynamicQuantizeMatMul": (((1, 3),), None),
    "DynamicQuantizeLSTM": (((1, 9), (2, 11)), None),
    "QAttention": (((0, 6), (1, 7)), None),
}
_SIGNED_TO_UNSIGNED = 128
_OPSET_WHERE_MAX_BROADCASTS, _OPSET_WHERE_SLICE_TAKES_INPUTS = 8, 10


def sharpen(graph: GraphProto, inputs: list[str], opset: int, capacities: Mapping[str, int]) -> set[str]:
    """Returns the tensors that now depend on the inputs, whose halves it has widened to float32.

    The types in the graph's declarations stay as they were, so that later rewrites know what was half.
    """
    if any(item.s.startswith(b"SAME") for node in editing.all_nodes(graph) for item in node.attribute):
        SamePadding(opset).apply(graph)
    if any(node.op_type == "DynamicQuantizeLSTM" for node in editing.all_nodes(graph)):
        QuantisedLstm(opset).apply(graph)
    Respell(opset, capacities).apply(graph)
    varying = editing.varying_tensors(graph, inputs)  # a respelt CastLike may have become constant
    Widen(varying).apply(graph)
    return varying


def _range_of(kind: int) -> tuple[int, int]:
    bounds = np.iinfo(helper.tensor_dtype_to_np_dtype(kind))
    return bounds.min, bounds.max


class Respell(Rewrite):
    def __init__(self, opset: int, capacities: Mapping[str, int]) -> None:
        super().__init__()
        self.opset, self._capacities = opset, capacities

    def rewrite(self, node: NodeProto) -> None:
        kind = self.types.get(node.output[0]) if node.output and not node.domain else None
        if node.op_type in SELECTORS and name_of(node) in self._capacities:
            self._capped(node)
        elif kind and node.op_type in ("DFT", "STFT"):
            self._in_doubles(node, kind)
        elif kind and node.op_type == "Sigmoid":
            self._sigmoid(node, kind)
        elif kind and kind in FLOATS and node.op_type == "ReduceLogSumExp":
            self._shifted_log_sum(node, kind)
        elif kind and node.op_type == "ReduceLogSumExp":
            self._log_sum_of_integers(node, kind)
        elif kind and node.op_type == "CastLike":
            self.emit("Cast", node.input[0], to=kind, into=node.output[0])
        elif kind and kind not in FLOATS and operators.interpolates(node):
            self._interpolated_integers(node, kind)
        elif kind and kind not in FLOATS and node.op_type == "Pow" and self.types.get(node.input[1]) in FLOATS:
            self._saturated_power(node, kind)
        elif node.op_type in _INTEGER_PRODUCTS:
            self._unsigned_product(node)
        else:
            self.keep(node)

    def end(self, owner: NodeProto | None) -> None:
        """onnxruntime's Scan gives wrong values unless a node of its body writes each result, and that one alone."""
        if owner is None or owner.op_type != "Scan":
            return
        unclaimed = {name for node in self.graph.node for name in node.output}
        for value in self.graph.output:
            if value.name not in unclaimed:
                kind, value.name = self.types[value.name], self.emit("Identity", value.name)
                self.types[value.name] = kind
            unclaimed.discard(value.name)

    def _capped(self, node: NodeProto) -> None:
        """As the artifact's padded outputs are, so that a seeded sample which overflows still checks it."""
        rows = next((item.i for item in node.attribute if item.name == "axis"), int(node.op_type == "NonZero"))
        bounds = {"starts": [0], "ends": [self._capacities[name_of(node)]], "axes": [rows]}
        result, node.output[0] = node.output[0], self.declare(self.fresh_name(), self.types.get(node.output[0], 0))
        self.keep(node)
        if self.opset < _OPSET_WHERE_SLICE_TAKES_INPUTS:
            self.emit("Slice", node.output[0], into=result, **bounds)
        else:
            self.emit(
                "Slice", node.output[0], *(self.constant(x, TensorProto.INT64) for x in bounds.values()), into=result
            )

    def _in_doubles(self, node: NodeProto, kind: int) -> None:
        """In float32, onnxruntime's transform loses digits as it gets longer."""
        for place in (place for place, name in enumerate(node.input) if self.types.get(name) in FLOATS):
            wide = self.emit("Cast", node.input[place], to=TensorProto.DOUBLE)
            node.input[place] = self.declare(wide, TensorProto.DOUBLE)
        result, node.output[0] = node.output[0], self.declare(self.fresh_name(), TensorProto.DOUBLE)
        self.keep(node)
        self.emit("Cast", node.output[0], to=kind, into=result)

    def _sigmoid(self, node: NodeProto, kind: int) -> None:
        """onnxruntime's is right to within 1e-7, which hides a score near zero. This one keeps all its digits."""
        odds_against = self.emit("Exp", self.emit("Neg", node.input[0]))
        one = self.declare(self.constant(1, kind), kind)
        self.emit("Reciprocal", self.emit("Add", odds_against, one), into=node.output[0])

    def _shifted_log_sum(self, node: NodeProto, kind: int) -> None:
        """From some opsets on, onnxruntime runs ONNX's plain definition of it, which overflows."""
        (terms, *axes), settings = node.input, {item.name: helper.get_attribute_value(item) for item in node.attribute}
        largest = 6e4 if kind in HALVES else 1e38
        finite = self._clamped(terms, -largest, largest, kind)
        keeping_axes: dict[str, Any] = settings | {"keepdims": 1}
        shifted = self.emit("Sub", terms, self.emit("ReduceMax", finite, *axes, **keeping_axes))
        rest = self.emit("ReduceLogSumExp", shifted, *axes, **settings)
        self.emit("Add", rest, self.emit("ReduceMax", finite, *axes, **settings), into=node.output[0])

    def _log_sum_of_integers(self, node: NodeProto, kind: int) -> None:
        """onnxruntime truncates each exponential, so only the largest terms count."""
        result, node.output[0] = node.output[0], self.declare(self.fresh_name(), TensorProto.FLOAT)
        node.input[0] = self.declare(self.emit("Cast", node.input[0], to=TensorProto.FLOAT), TensorProto.FLOAT)
        self._shifted_log_sum(node, TensorProto.FLOAT)
        self.emit("Cast", node.output[0], to=kind, into=result)

    def _clamped(self, name: str, low: float, high: float, kind: int) -> str:
        if self.opset < _OPSET_WHERE_MAX_BROADCASTS:
            return self.emit("Clip", name, min=float(low), max=float(high))
        lowest, highest = (self.declare(self.constant(bound, kind), kind) for bound in (low, high))
        return self.emit("Min", self.emit("Max", name, lowest), highest)

    def _interpolated_integers(self, node: NodeProto, kind: int) -> None:
        """onnxruntime does it in fixed point for some layouts, and a float shows which results are near a tie."""
        result, node.output[0] = node.output[0], self.declare(self.fresh_name(), TensorProto.FLOAT)
        node.input[0] = self.declare(self.emit("Cast", node.input[0], to=TensorProto.FLOAT), TensorProto.FLOAT)
        self.keep(node)
        bounded = self._clamped(node.output[0], *_range_of(kind), TensorProto.FLOAT)
        if operators.rounds_interpolated_integers(node):
            bounded = self.emit("Round", self.declare(bounded, TensorProto.FLOAT))
        self.emit("Cast", self.declare(bounded, TensorProto.FLOAT), to=kind, into=result)

    def _saturated_power(self, node: NodeProto, kind: int) -> None:
        """What onnxruntime makes of a power that does not fit its integer, such as 0 to -0.5, depends on the CPU."""
        power = self.emit("Pow", *(self.emit("Cast", name, to=TensorProto.DOUBLE) for name in node.input))
        highest = _range_of(kind)[1]
        is_too_large = self.emit("Greater", power, self.constant(highest, TensorProto.DOUBLE))
        whole = self.emit("Cast", power, to=kind)
        self.emit("Where", is_too_large, self.constant(highest, kind), whole, into=node.output[0])

    def _unsigned_product(self, node: NodeProto) -> None:
        """On an x86 without VNNI, onnxruntime's sums of signed bytes saturate at 16 bits. Unsigned ones do not."""
        pairs, result_zero = _INTEGER_PRODUCTS[node.op_type]
        for operand, zero in pairs:
            if self.types.get(node.input[operand]) == TensorProto.INT8:
                node.input.extend([""] * (zero + 1 - len(node.input)))
                node.input[zero] = self._unsigned(node.input[zero] or self.constant(0, TensorProto.INT8))
                node.input[operand] = self._unsigned(node.input[operand])
        if result_zero is None or self.types.get(node.output[0]) != TensorProto.INT8:
            self.keep(node)
            return
        result, node.output[0] = node.output[0], self.fresh_name()
        node.input[result_zero] = self._unsigned(node.input[result_zero])
        self.keep(node)
        self.emit("Cast", self._plus(node.output[0], -_SIGNED_TO_UNSIGNED), to=TensorProto.INT8, into=result)

    def _unsigned(self, name: str) -> str:
        return self.emit("Cast", self._plus(name, _SIGNED_TO_UNSIGNED), to=TensorProto.UINT8)

    def _plus(self, name: str, amount: int) -> str:
        return self.emit("Add", self.emit("Cast", name, to=TensorProto.INT32), self.constant(amount, TensorProto.INT32))


class Widen(Rewrite):
    """Computes in float32 what depends on the inputs. Constants keep their types, and a Cast to half rounds."""

    def __init__(self, varying: set[str]) -> None:
        super().__init__()
        self.varying = varying

    def rewrite(self, node: NodeProto) -> None:
        if self.varying.intersection(node.output):
            narrows = operators.narrows_to_half(node, self.types)
            node.input[:] = [self._widened(name) for name in node.input]
            if narrows:
                node.input[0] = self.emit("Cast", node.input[0], to=TensorProto.FLOAT16)
            for attribute in node.attribute:
                if attribute.name in editing.TYPE_ATTRIBUTES and attribute.i in HALVES:
                    attribute.i = TensorProto.FLOAT
        self.keep(node)

    def end(self, owner: NodeProto | None) -> None:
        if owner is not None and self.varying.intersection(owner.output):
            for value in self.graph.output:
                value.name = self._widened(value.name)

    def _widened(self, name: str) -> str:
        if name in self.varying or self.types.get(name) not in HALVES:
            return name
        return self.declare(self.emit("Cast", name, to=TensorProto.FLOAT), self.types[name])

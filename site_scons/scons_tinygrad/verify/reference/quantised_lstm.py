"""Spells out onnxruntime's DynamicQuantizeLSTM as a Scan, so that noise reaches the quantiser of each step's state.

Saturated gates give that quantiser exact ties, which no noise on the operator's own inputs can tip.
"""

from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper

from .editing import Rewrite

MARK = "scons-tinygrad/lstm"  # of such a Scan, whose first two inputs are its state
_OPSET_WITH_DYNAMIC_QUANTISERS = 11
_FLOAT = TensorProto.FLOAT


class QuantisedLstm(Rewrite):
    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def rewrite(self, node: NodeProto) -> None:
        if node.op_type != "DynamicQuantizeLSTM" or node.input[4] or self._opset < _OPSET_WITH_DYNAMIC_QUANTISERS:
            self.keep(node)
            return
        x, weights, recurrence, bias, _, hidden, memory, peepholes, *quantisation = node.input
        settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        direction = settings.get("direction", b"forward")
        backwards = [False, True] if direction == b"bidirectional" else [direction == b"reverse"]
        matrices = self._restored(weights, *quantisation[:2]), self._restored(recurrence, *quantisation[2:])
        rounded, runs = self._rounded(x), []
        for way, is_backward in enumerate(backwards):
            state = [self._first_state(given, way, x, settings["hidden_size"]) for given in (hidden, memory)]
            body = self._step([*matrices, bias], peepholes, settings, way, len(backwards))
            results = [self.declare(self.fresh_name(), _FLOAT) for _ in range(3)]
            order: dict[str, Any] = {f"scan_{side}_directions": [int(is_backward)] for side in ("input", "output")}
            scan = helper.make_node("Scan", [*state, rounded], results, body=body, num_scan_inputs=1, **order)
            scan.doc_string = MARK
            self.keep(scan)
            runs.append([results[2], *results[:2]])
        for name, parts, axis in zip(node.output, zip(*runs), (1, 0, 0)):
            if name:
                self.emit("Concat", *parts, axis=axis, into=name)

    def _step(self, weights: list[str], peepholes: str, settings: dict[str, Any], way: int, ways: int) -> GraphProto:
        """A plain LSTM takes one step in all its directions, so that its settings stay as they are. One is kept."""
        with self.branch() as body:
            hidden, memory, row = (self.fresh_name() for _ in range(3))
            x = self._float("Reshape", row, self.emit("Concat", self._integers([1]), self.emit("Shape", row), axis=0))
            state = [self._float("Concat", *[own] * ways, axis=0) for own in (self._rounded(hidden), memory)]
            both = [self.declare(self.fresh_name(), _FLOAT) for _ in range(2)]
            self.keep(helper.make_node("LSTM", [x, *weights, "", *state, peepholes], ["", *both], **settings))
            results = [self._float("Gather", own, self._integers([way])) for own in (*both, both[0])]
        body.input.extend(helper.make_tensor_value_info(name, _FLOAT, None) for name in (hidden, memory, row))
        body.output.extend(helper.make_tensor_value_info(name, _FLOAT, [None] * 3) for name in results)
        return body

    def _first_state(self, given: str, way: int, x: str, size: int) -> str:
        if given:
            return self._float("Gather", given, self._integers([way]))
        batch = self.emit("Gather", self.emit("Shape", x), self._integers([1]))
        shape = self.emit("Concat", self._integers([1]), batch, self._integers([size]), axis=0)
        return self._float("ConstantOfShape", shape)

    def _rounded(self, real: str) -> str:
        kinds = TensorProto.UINT8, _FLOAT, TensorProto.UINT8
        steps, scale, zero = results = [self.declare(self.fresh_name(), kind) for kind in kinds]
        self.keep(helper.make_node("DynamicQuantizeLinear", [real], results))
        return self._dequantised(steps, scale, zero)

    def _restored(self, steps: str, scale: str, zero: str) -> str:
        """A scale and a zero point are for a whole direction, or for each of its columns."""
        by_column = self._integers([0, 1, -1])
        real = self._dequantised(steps, self._float("Reshape", scale, by_column), self.emit("Reshape", zero, by_column))
        return self._float("Transpose", real, perm=[0, 2, 1])

    def _dequantised(self, steps: str, scale: str, zero: str) -> str:
        centred = self._float("Sub", *(self._float("Cast", name, to=_FLOAT) for name in (steps, zero)))
        return self._float("Mul", centred, scale)

    def _float(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.declare(self.emit(op, *inputs, **attributes), _FLOAT)

    def _integers(self, values: list[int]) -> str:
        return self.constant(values, TensorProto.INT64)

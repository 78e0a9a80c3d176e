"""Spells out the generator that formats/onnx_random.py describes, so that the reference gets the artifact's draws.

It computes in int64, with no shifts, as old opsets have neither those nor unsigned products.
"""

import math
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ...formats.onnx_random import DOMAIN, KEYS, OPERATORS
from .spelling import Spelling

_INT64, _HALF_WORD = TensorProto.INT64, 1 << 32
_STEPS = 1 << 23  # of a uniform number
_OPSET_WHERE_AXES_ARE_AN_INPUT = 18


class _Generator(Spelling):
    def _low_half(self, x: str) -> str:
        return self.emit("Cast", self.emit("Cast", x, to=TensorProto.UINT32), to=_INT64)

    def _high_half(self, x: str) -> str:
        return self._low_half(self.emit("Div", self.emit("Sub", x, self._low_half(x)), self.integers(_HALF_WORD)))

    def _joined(self, high: str, low: str) -> str:
        return self.emit("Add", self.emit("Mul", high, self.integers(_HALF_WORD)), low)

    def _bits(self, counters: str, key: int) -> str:
        signed_key = self.integers(key - (key >> 63 << 64))
        weyl = self.emit("Mul", counters, signed_key)
        addends, x = [weyl, self.emit("Add", weyl, signed_key)] * 2, weyl
        for addend in addends:
            square = self.emit("Add", self.emit("Mul", x, x), addend)
            bits = self._high_half(square)
            x = self._joined(square, bits)
        return bits


class Streams(_Generator):
    operators = frozenset(("Start", "Fork"))

    def spell(self, node: NodeProto, settings: dict[str, Any]) -> list[str] | None:
        if node.domain != DOMAIN:
            return None
        (given,) = node.input
        if node.op_type == "Fork":
            return [self._mix(self.emit("Add", given, self.integers(settings["salt"])))]
        stream = self._mix(self.emit("Add", self._mix(self.picked(given, 0, 0)), self.picked(given, 0, 1)))
        return [stream, self.emit("Add", given, self.integers([0, 1]))]

    def _mix(self, counter: str) -> str:
        return self._joined(self._bits(counter, KEYS[0]), self._bits(counter, KEYS[1]))


class Draws(_Generator):
    operators = frozenset(OPERATORS)

    def spell(self, node: NodeProto, settings: dict[str, Any]) -> list[str] | None:
        if node.domain not in ("", "ai.onnx"):
            return None
        *given, stream = node.input
        shape = self.emit("Shape", given[0]) if given else self.integers(settings["shape"])
        kind = self.kind_of(given[0]) if given else TensorProto.FLOAT
        if node.op_type == "Multinomial":
            drawn, kind = self._classes(given[0], stream, settings.get("sample_size", 1)), TensorProto.INT32
        elif node.op_type == "Bernoulli":
            drawn = self.emit("Less", *self._uniform(stream, shape), self._float(given[0]))
        elif "Uniform" in node.op_type:
            low, high = settings.get("low", 0.0), settings.get("high", 1.0)
            drawn = self._scaled(self._uniform(stream, shape)[0], high - low, low)
            if low < high:
                drawn = self.emit("Min", drawn, self.constant(float(np.nextafter(np.float32(high), np.float32(low)))))
        else:
            first, second = self._uniform(stream, shape, 2)
            radius = self.emit("Sqrt", self.emit("Mul", self._minus_log(first), self.constant(2)))
            unit = self.emit("Mul", radius, self.emit("Cos", self.emit("Mul", second, self.constant(math.tau))))
            drawn = self._scaled(unit, settings.get("scale", 1.0), settings.get("mean", 0.0))
        return [self.emit("Cast", drawn, to=settings.get("dtype", kind))]

    def _float(self, x: str) -> str:
        return self.emit("Cast", x, to=TensorProto.FLOAT)

    def _scaled(self, x: str, factor: float, addend: float) -> str:
        return self.emit("Add", self.emit("Mul", x, self.constant(factor)), self.constant(addend))

    def _minus_log(self, fractions: str) -> str:
        """The noise of a trial can take a fraction over 1."""
        return self.emit("Abs", self.emit("Log", fractions))

    def _uniform(self, stream: str, shape: str, count: int = 1) -> list[str]:
        ones = self.emit("ConstantOfShape", shape, value=helper.make_tensor("one", TensorProto.FLOAT, [1], [1]))
        places = self.emit("Reshape", self.reshaped(self.emit("NonZero", self.reshaped(ones, -1)), -1), shape)
        firsts = self.emit("Add", stream, self.emit("Mul", places, self.integers(count)))
        found = []
        for number in range(count):
            bits = self._bits(self.emit("Add", firsts, self.integers(number)), KEYS[0])
            steps = self._float(self.emit("Div", bits, self.integers(_HALF_WORD // _STEPS)))
            found.append(self._scaled(steps, 1 / _STEPS, 0.5 / _STEPS))
        return found

    def _classes(self, logits: str, stream: str, samples: int) -> str:
        (fractions,) = self._uniform(stream, self.shape(self.side(logits, 0), samples, self.side(logits, 1)))
        rows = self.reshaped(self._float(self._below_their_peak(logits)), 0, 1, -1)
        noisy = self.emit("Sub", rows, self.emit("Log", self._minus_log(fractions)))
        return self.emit("ArgMax", noisy, axis=2, keepdims=0)

    def _below_their_peak(self, logits: str) -> str:
        """A row whose peak is not finite stays as it is."""
        wide = logits if self.kind_of(logits) == TensorProto.DOUBLE else self._float(logits)
        if self.opset >= _OPSET_WHERE_AXES_ARE_AN_INPUT:
            peak = self.emit("ReduceMax", wide, self.integers([1]))
        else:
            peak = self.emit("ReduceMax", wide, axes=[1])
        is_not_finite = self.emit("IsNaN", self._float(self.emit("Sub", peak, peak)))
        return self.emit("Where", is_not_finite, wide, self.emit("Sub", wide, peak))

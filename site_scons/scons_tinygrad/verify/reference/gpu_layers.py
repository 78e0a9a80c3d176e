"""Spells out the fused layers that onnxruntime's optimiser writes for a GPU, and for which its CPU has no kernel."""

from typing import Any

from onnx import NodeProto

from .spelling import Spelling

_MICROSOFT = "com.microsoft"
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


class GpuLayers(Spelling):
    operators = frozenset(
        ("BiasAdd", "BiasSplitGelu", "GemmFastGelu", "GroupNorm", "MultiHeadAttention", "NhwcConv", "SkipGroupNorm")
    )

    def spell(self, node: NodeProto, settings: dict[str, Any]) -> list[str] | None:
        x, *others = node.input
        match node.op_type if node.domain == _MICROSOFT else None:
            case "BiasAdd":
                return [self.emit("Add", self.emit("Add", x, others[0]), others[1])]
            case "BiasSplitGelu":
                halves = self.reshaped(self.emit("Add", x, others[0]), 0, 0, 2, -1)
                return [self.emit("Mul", self.picked(halves, 2, 0), self._fused("Gelu", x, self.picked(halves, 2, 1)))]
            case "GemmFastGelu":
                return [self._fused("FastGelu", x, self.emit("MatMul", x, others[0]), *others[1:])]
            case "NhwcConv":
                operands = (self.emit("Transpose", own, perm=_TO_CHANNELS_FIRST) for own in (x, others[0]))
                result = self.emit("Conv", *operands, *others[1:], **settings)
                return [self.emit("Transpose", result, perm=_TO_CHANNELS_LAST)]
            case "GroupNorm" | "SkipGroupNorm":
                return self._group_norm(x, *others, **settings)
            case "MultiHeadAttention":
                self._unpack(node)
        return None

    def _fused(self, op: str, like: str, *inputs: str) -> str:
        return self.declare(self.emit(op, *inputs, domain=_MICROSOFT), self.kind_of(like))

    def _unpack(self, node: NodeProto) -> None:
        """A packed tensor is (batch, token, head, part, element), and stands for the inputs that are left out."""
        inputs = [*node.input, "", ""]
        first = 0 if not inputs[1] else 1 if not inputs[2] else None
        if first is not None:
            inputs[first:3] = [self.reshaped(self.picked(inputs[first], 3, own), 0, 0, -1) for own in range(3 - first)]
            node.input[:] = inputs[: max(len(node.input), 3)]

    def _group_norm(
        self,
        x: str,
        scale: str,
        shift: str,
        skip: str = "",
        bias: str = "",
        *,
        groups: int,
        activation: int,
        channels_last: int = 1,
        epsilon: float = 1e-5,
    ) -> list[str]:
        kind = self.kind_of(x)

        def by_channel(values: str) -> str:
            wide = self.emit("Cast", values, to=kind) if self.kind_of(values) != kind else values
            return wide if channels_last else self.reshaped(wide, -1, 1, 1)

        if skip:
            # A skip of (batch, channel) is the same for all pixels.
            sides = (0, -1, self.side(x, 3)) if channels_last else (0, self.side(x, 1), -1)
            x = self.emit(
                "Reshape", self.emit("Add", *(self.reshaped(own, *sides) for own in (x, skip))), self.emit("Shape", x)
            )
        summed = self.emit("Add", x, by_channel(bias)) if bias else x
        planes = self.emit("Transpose", summed, perm=_TO_CHANNELS_FIRST) if channels_last else summed
        settings = (self.constant([number] * groups, kind) for number in (1, 0))
        grouped = self.emit("InstanceNormalization", self.reshaped(planes, 0, groups, -1), *settings, epsilon=epsilon)
        result = self.emit("Reshape", grouped, self.emit("Shape", planes))
        result = self.emit("Transpose", result, perm=_TO_CHANNELS_LAST) if channels_last else result
        result = self.emit("Add", self.emit("Mul", result, by_channel(scale)), by_channel(shift))
        return [self.emit("Mul", result, self.emit("Sigmoid", result)) if activation else result, summed]

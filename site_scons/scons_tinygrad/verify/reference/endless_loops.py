"""Makes the engine refuse inputs on which a Loop does not end, where it would run for ever."""

import onnx
from onnx import TensorProto

from ...formats.manifest import MAX_ITERATIONS
from .editing import Rewrite, all_nodes


class _Bounded(Rewrite):
    def rewrite(self, node: onnx.NodeProto) -> None:
        self.keep(node)

    def end(self, owner: onnx.NodeProto | None) -> None:
        """Past the limit, the body reads beyond a table of one flag. That is an error in every engine."""
        if owner is not None and owner.op_type == "Loop":
            number, goes_on = self.graph.input[0], self.graph.output[0]
            place = self.emit("Div", number.name, self.constant(MAX_ITERATIONS, TensorProto.INT64))
            is_within = self.emit("Gather", self.constant([1], TensorProto.BOOL), place)
            goes_on.name = self.emit("And", goes_on.name, is_within)


def bound(graph: onnx.GraphProto) -> None:
    if any(node.op_type == "Loop" for node in all_nodes(graph)):
        _Bounded().apply(graph)

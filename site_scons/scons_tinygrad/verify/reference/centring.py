"""Has onnxruntime's InstanceNormalization read an image whose mean is already near zero.

It scales the image and its mean apart, and then subtracts. Where the deviation is small beside the mean, as in a single
pixel, little is left but the rounding of those two. This follows the noise, which is still that of the whole operator.
"""

from onnx import GraphProto, NodeProto

from . import editing


def centre_first(graph: GraphProto) -> None:
    if any(node.op_type == "InstanceNormalization" for node in editing.all_nodes(graph)):
        _CentreFirst().apply(graph)


class _CentreFirst(editing.Rewrite):
    def rewrite(self, node: NodeProto) -> None:
        if node.op_type == "InstanceNormalization":
            node.input[0] = self.emit("Sub", node.input[0], self.emit("GlobalAveragePool", node.input[0]))
        self.keep(node)

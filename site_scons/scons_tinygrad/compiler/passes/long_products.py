"""Cuts a very deep matrix product into stretches, whose sums are then added. One running sum would drift."""

import functools
import operator

from ..ir import tensors
from ..ir.encoded import EncodedMatMul, EncodedMatrix
from ..ir.graph import Graph, Value
from ..ir.primitives import MatMul

_DEEPEST, _STRETCH = 32768, 2048


def split_long_products(graph: Graph) -> Graph:
    def in_stretches(value: Value, operands: list[Value]) -> Value | None:
        primitive = value.producer and value.producer.primitive
        if isinstance(primitive, EncodedMatMul) and primitive.matrix.depth > _DEEPEST:
            return _encoded_in_stretches(operands[0], primitive.matrix)
        if not value.made_by(MatMul) or value.dtype.kind != "f" or operands[0].shape[-1] <= _DEEPEST:
            return None
        left, right = operands
        count, rest = divmod(left.shape[-1], _STRETCH)
        whole = count * _STRETCH
        rows = tensors.reshape(tensors.cut(left, -1, 0, whole), (*left.shape[:-1], count, _STRETCH))
        columns = tensors.reshape(
            tensors.cut(right, -2, 0, whole), (*right.shape[:-2], count, _STRETCH, right.shape[-1])
        )
        assert isinstance(primitive, MatMul)
        sums = tensors.at(tensors.total(primitive(tensors.move_axis(rows, -2, -3), columns), [-3]), -3, 0)
        return sums + primitive(tensors.cut(left, -1, whole), tensors.cut(right, -2, whole)) if rest else sums

    return graph.rewritten(in_stretches)


def _encoded_in_stretches(rows: Value, matrix: EncodedMatrix) -> Value:
    """Each stretch has a kernel of its own, so they are longer."""
    block = matrix.encoding.block if matrix.blocks > 1 else _STRETCH
    length = max(4 * _STRETCH // block, 1) * block
    products = (
        EncodedMatMul(matrix.stretch(start, start + length))(tensors.cut(rows, -1, start, start + length))
        for start in range(0, matrix.depth, length)
    )
    return functools.reduce(operator.add, products)

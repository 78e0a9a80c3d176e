"""Products of matrices and of tensors."""

import math
import re

import numpy as np

from ..ir import functions, tensors
from ..ir.dtypes import FLOAT, INT64
from ..ir.graph import Value, constant
from .registry import operator

operator("MatMul")(tensors.matmul)


def _times(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if x.dtype.kind == "f":
        return x * factor
    if factor.is_integer():
        return x * functions.cast(constant(factor, FLOAT), INT64).convert(x.dtype)
    return functions.cast(x.convert(FLOAT) * factor, x.dtype)


@operator("Gemm")
def gemm(
    left: Value,
    right: Value,
    addend: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    left, right = (
        tensors.move_axis(x, -1, -2) if flag and x.rank > 1 else x for x, flag in ((left, transA), (right, transB))
    )
    product = _times(tensors.matmul(left, right), alpha)
    return product + _times(addend, beta) if addend and beta else product


Term = tuple[Value, list[str]]  # a tensor, and a label for each of its axes


def _labels(subscripts: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end, so that they line up as in broadcasting."""
    before, dots, after = subscripts.partition("...")
    return [*before, *map(str, range(rank - len(before) - len(after) if dots else 0, 0, -1)), *after]


def _arranged(term: Term, *groups: list[str]) -> Value:
    """With one axis for each group of labels."""
    x, labels = term
    ordered = tensors.transpose(x, (labels.index(label) for group in groups for label in group))
    return tensors.reshape(ordered, (math.prod(x.shape[labels.index(label)] for label in group) for group in groups))


def _without_repeats(term: Term) -> Term:
    """A label that stands twice takes a diagonal."""
    x, labels = term
    for label in dict.fromkeys(labels):
        axes = [axis for axis, other in enumerate(labels) if other == label]
        if len(axes) > 1:
            others, side = [axis for axis in range(x.rank) if axis not in axes], x.shape[axes[0]]
            block = tensors.reshape(tensors.transpose(x, [*others, *axes]), (*(x.shape[axis] for axis in others), -1))
            x = tensors.cut(block, -1, step=sum(side**order for order in range(len(axes))))
            labels = [*(labels[axis] for axis in others), label]
    return x, labels


def _keeping(term: Term, needed: set[str]) -> Term:
    """Sums over the other labels."""
    x, labels = term
    summed = tensors.total(x, (axis for axis, label in enumerate(labels) if label not in needed))
    kept = [label for label in labels if label in needed]
    return tensors.reshape(summed, (x.shape[labels.index(label)] for label in kept)), kept


def _contracted(first: Term, second: Term, needed: set[str], sizes: dict[str, int]) -> Term:
    first, second = _keeping(first, needed | set(second[1])), _keeping(second, needed | set(first[1]))
    shared = [label for label in first[1] if label in second[1]]
    stacks, depth = ([label for label in shared if (label in needed) == wanted] for wanted in (True, False))
    rows, columns = ([label for label in term[1] if label not in shared] for term in (first, second))
    product = tensors.matmul(_arranged(first, stacks, rows, depth), _arranged(second, stacks, depth, columns))
    labels = stacks + rows + columns
    return tensors.reshape(product, map(sizes.__getitem__, labels)), labels


def einsum_labels(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """Returns a label for each axis of each operand, and for each axis of the result."""
    given, arrow, wanted = re.sub(r"\s", "", equation).partition("->")
    operands = [_labels(text, rank) for rank, text in zip(ranks, given.split(","), strict=True)]
    used = {label for labels in operands for label in labels}
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in used if label.isalpha() and given.count(label) == 1))
    return operands, _labels(wanted, sum(map(str.isdigit, used)) + len(wanted.replace("...", "")))


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    given, result = einsum_labels(equation, [x.rank for x in operands])
    terms = list(zip(operands, given))
    sizes: dict[str, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = np.broadcast_shapes((sizes.get(label, 1),), (size,))
    term, *rest = (_without_repeats((tensors.broadcast(x, map(sizes.__getitem__, names)), names)) for x, names in terms)
    while rest:
        second, *rest = rest
        term = _contracted(term, second, set(result).union(*(labels for _, labels in rest)), sizes)
    return _arranged(_keeping(term, set(result)), *([label] for label in result))

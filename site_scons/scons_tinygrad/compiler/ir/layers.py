"""Whole layers of a transformer, which passes put together from simpler nodes for a back end that has their kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from .combiner import roomy
from .dtypes import FLOAT
from .expression import Expression
from .graph import Primitive, Shape, Value

T = TypeVar("T")


@dataclass(frozen=True)
class Standardise(Primitive):
    """Divides each row by its root mean square, after taking its mean away if it `centres`."""

    centres: bool
    epsilon: float  # is added to the mean square

    def result(self, x: Value) -> tuple[Shape, np.dtype]:
        return x.shape, x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            rows = roomy(x) - roomy(x).mean(-1, keepdims=True) if self.centres else roomy(x)
            return (rows / np.sqrt(np.mean(rows * rows, -1, keepdims=True) + self.epsilon)).astype(x.dtype)


@dataclass(frozen=True)
class Attention(Primitive):
    """Weighs values by the softmax of their scores, and gives float32.

    The queries are (stack..., rows..., depth), the keys (stack..., key, depth) and the values (stack..., key, column).
    Keys and values may each come in parts, which follow one another. The further operands are those of `scoring`, and
    are broadcast to (stack..., rows..., key).
    """

    scoring: Expression  # makes a score of the product of a query and a key, which is its first operand
    parts: tuple[int, int]  # of the keys, and of the values
    has_length: bool  # the last operand says how many of the keys count
    zeroes_nans: bool  # a weight that would be NaN is zero, as for a query that sees no key

    def sorted_out(self, operands: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T], Sequence[T]]:
        """Returns the queries, the parts of the keys, those of the values, and the rest."""
        values, others = 1 + self.parts[0], 1 + sum(self.parts)
        return operands[0], operands[1:values], operands[values:others], operands[others:]

    def result(self, *operands: Value) -> tuple[Shape, np.dtype]:
        queries, _, values, _ = self.sorted_out(operands)
        return (*queries.shape[:-1], values[0].shape[-1]), FLOAT

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        queries, *parts, others = self.sorted_out(operands)
        keys, values = (roomy(np.concatenate(own, -2)) for own in parts)
        count, shape = max(int(others[-1]), 0) if self.has_length else None, queries.shape[:-1]
        with np.errstate(all="ignore"):
            products = roomy(queries).reshape(*shape[: keys.ndim - 2], -1, keys.shape[-1]) @ keys.swapaxes(-1, -2)
            scores = roomy(self.scoring.on_arrays([products.reshape(*shape, -1).astype(FLOAT), *others]))[..., :count]
            powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
            weights = powers / powers.sum(-1, keepdims=True)
            weights = np.where(np.isnan(weights), 0, weights) if self.zeroes_nans else weights
            results = weights.reshape(*products.shape[:-1], weights.shape[-1]) @ values[..., :count, :]
            return results.reshape(*shape, -1).astype(FLOAT)

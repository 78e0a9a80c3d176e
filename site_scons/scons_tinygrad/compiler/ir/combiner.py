"""The ways to make one element of many."""

import enum

import numpy as np

from . import dtypes, functions
from .dtypes import Number
from .scalars import A


class Combiner(enum.Enum):
    SUM = "sum"
    PRODUCT = "product"
    MAXIMUM = "max"
    MINIMUM = "min"

    @property
    def ufunc(self) -> np.ufunc:
        return {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}[self.value]

    def start(self, dtype: np.dtype) -> Number:
        lowest, highest = dtypes.extremes(dtype)
        return {"sum": 0, "product": 1, "max": lowest, "min": highest}[self.value]

    def of_two(self, so_far: A, term: A) -> A:
        if self in (Combiner.SUM, Combiner.PRODUCT):
            return so_far + term if self is Combiner.SUM else so_far * term
        return functions.maximum(so_far, term) if self is Combiner.MAXIMUM else functions.minimum(so_far, term)

    def of_array(self, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        """The axes stay, with one element each."""
        with np.errstate(all="ignore"):
            return self.ufunc.reduce(roomy(x), axes, keepdims=True).astype(x.dtype)


def roomy(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) if dtypes.is_float(x.dtype) else x

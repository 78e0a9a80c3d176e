"""Outputs whose lengths depend on the data, in the form in which a pickle has them. They are compared in that form."""

from collections.abc import Sequence

import numpy as np

from ..formats.manifest import LENGTHS, TensorSpec
from .samples import Arrays


def fits(array: np.ndarray, spec: TensorSpec) -> bool:
    if not spec.lengths or array.ndim != len(spec.shape):
        return array.shape == spec.shape
    axes = zip(array.shape, spec.shape, spec.lengths)
    return all(size == most or (place is not None and size < most) for size, most, place in axes)


def padded(outputs: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    """One that does not fit stays as it is, for the comparison to refuse."""
    found, lengths = dict(outputs), dict[int | None, int]()
    for spec in (spec for spec in specs if spec.lengths):
        array = outputs[spec.name]
        if not array.size and not fits(array, spec):  # onnxruntime gives no shape to an empty loop's rows
            array = array.reshape([most if place is None else 0 for most, place in zip(spec.shape, spec.lengths)])
        if not fits(array, spec):
            continue
        found[spec.name] = np.pad(array, [(0, most - size) for most, size in zip(spec.shape, array.shape)])
        for place, size in zip(spec.lengths, array.shape):
            # Two outputs for which the artifact has one length must have one here too.
            lengths[place] = size if lengths.get(place, size) == size else -1
    for spec in (spec for spec in specs if spec.name == LENGTHS):
        found[LENGTHS] = np.array([lengths.get(place, -1) for place in range(spec.size)], np.int64)
    return found

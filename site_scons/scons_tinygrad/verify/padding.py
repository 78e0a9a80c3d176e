"""Outputs whose lengths depend on the data, in the form in which a pickle has them. They are compared in that form."""

from collections.abc import Sequence

import numpy as np

from ..formats.manifest import LENGTHS, TensorSpec
from .samples import Arrays


def fits(array: np.ndarray, spec: TensorSpec) -> bool:
    may_be_short = {*spec.varying, *(axis for axis, place in enumerate(spec.lengths) if place is not None)}
    axes = enumerate(zip(array.shape, spec.shape))
    return array.ndim == len(spec.shape) and all(
        size == most or (axis in may_be_short and size < most) for axis, (size, most) in axes
    )


def padded(outputs: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    """Axes that follow the call's dimensions are not padded. Nor is an output that does not fit, which then fails."""
    found, lengths = dict(outputs), dict[int | None, int]()
    for spec in (spec for spec in specs if spec.lengths):
        array = outputs[spec.name]
        if not array.size and not fits(array, spec):  # onnxruntime gives no shape to an empty loop's rows
            array = array.reshape([most if place is None else 0 for most, place in zip(spec.shape, spec.lengths)])
        if not fits(array, spec):
            continue
        margins = [(0, 0 if axis in spec.varying else most - array.shape[axis]) for axis, most in enumerate(spec.shape)]
        found[spec.name] = np.pad(array, margins) if np.any(margins) else array
        for place, size in zip(spec.lengths, array.shape):
            # Two outputs for which the artifact has one length must have one here too.
            lengths[place] = size if lengths.get(place, size) == size else -1
    for spec in (spec for spec in specs if spec.name == LENGTHS):
        found[LENGTHS] = np.array([lengths.get(place, -1) for place in range(spec.size)], np.int64)
    return found


def cut_to_capacity(outputs: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    """Drops the rows for which a pickle has no room."""
    return outputs | {
        spec.name: array[tuple(slice(None if at is None else most) for at, most in zip(spec.lengths, spec.shape))]
        for spec in specs
        if spec.lengths and (array := outputs[spec.name]).size and array.ndim == len(spec.shape)
    }


def trimmed(outputs: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    """Cuts a pickle's outputs to their true lengths."""
    return outputs | {
        spec.name: outputs[spec.name][tuple(slice(None if at is None else outputs[LENGTHS][at]) for at in spec.lengths)]
        for spec in specs
        if spec.lengths
    }

"""The measure that `max_error` limits: how far outputs are from the float model's, over a set of frames."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .samples import Arrays

WORST = 1e6  # stands for the error of an output that has overflowed, or that should be zeros and is not


class Sums(NamedTuple):
    """Of one output in one frame."""

    wrong: float  # the squared differences, or the number of integers that differ
    whole: float  # the float model's squares, or the number of integers
    is_integer: bool


FrameSums = dict[str, Sums]


def sums_of(actual: Arrays, expected: Arrays, outputs: Iterable[str]) -> FrameSums:
    return {name: _sums(actual[name], expected[name]) for name in outputs}


def _sums(actual: np.ndarray, expected: np.ndarray) -> Sums:
    """A row that only one of the two has, such as a detection, is wholly wrong."""
    is_integer = expected.dtype.kind in "biu"
    if actual.ndim != expected.ndim:  # an engine may give an empty result any shape
        actual, expected = actual.ravel(), expected.ravel()
    shared = tuple(slice(min(sizes)) for sizes in zip(actual.shape, expected.shape))
    if is_integer:
        count = max(actual.size, expected.size)
        return Sums(count - int(np.count_nonzero(actual[shared] == expected[shared])), count, True)
    if actual.shape != expected.shape:
        shape = np.maximum(actual.shape, expected.shape)
        actual, expected = (np.pad(own, [(0, rest) for rest in shape - own.shape]) for own in (actual, expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        # A mask may hold infinities on purpose.
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        wrong = np.square(np.where(is_same, 0, actual - expected)).sum()
        return Sums(float(wrong), float(np.square(expected[np.isfinite(expected)]).sum()), False)


def errors_of(frames: Sequence[FrameSums]) -> dict[str, float]:
    return {name: _error([frame[name] for frame in frames]) for name in (frames[0] if frames else ())}


def standard_errors_of(frames: Sequence[FrameSums]) -> dict[str, float]:
    """Estimates how far each error might be on as many other frames, by leaving each frame out in turn."""

    def jackknife(own: list[Sums]) -> float:
        wrong, whole = sum(sums.wrong for sums in own), sum(sums.whole for sums in own)
        without = [Sums(max(wrong - sums.wrong, 0), whole - sums.whole, sums.is_integer) for sums in own]
        errors = [_error([sums]) for sums in without if sums.whole > 0]
        return float(np.std(errors) * np.sqrt(len(errors) - 1)) if errors else 0

    return {name: jackknife([frame[name] for frame in frames]) for name in (frames[0] if frames else ())}


def _error(frames: Sequence[Sums]) -> float:
    wrong, whole = sum(sums.wrong for sums in frames), sum(sums.whole for sums in frames)
    if wrong == 0:
        return 0
    if not (whole and np.isfinite(wrong)):
        return WORST
    return min(wrong / whole if frames[0].is_integer else (wrong / whole) ** 0.5, WORST)

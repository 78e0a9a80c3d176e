"""Chooses how a layer's input becomes bytes, for the least error in the layer's results.

An integer product needs one scale for all its input, while trained networks have a few channels that are far larger
than the rest. So each channel is first multiplied by a number of its own, and its weights divided by that, as in
SmoothQuant. That makes the weights harder to round, so several strengths are tried, each with several ranges.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .observing import TAIL_START, Observed, Tail

HIGHEST_LEVEL, LARGEST_WEIGHT = 255, 127
# A channel's step follows its range to the first power, and the size of its weights to minus the second.
_POWERS = ((0, 0), (0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.25, 0.25), (0.5, 0.5), (0.75, 0.25))
_STRETCHES = (TAIL_START, 0.7, 0.8, 0.9, 1, 1.15, 1.3, 1.5, 2)  # of the ranges that calibration saw
_NARROWEST = 2.0**-12  # a channel's range or weight, as a share of the largest
_GAIN_WORTH_A_SHIFT = 0.9
_HEADROOM = 4


class Grid(NamedTuple):
    """A value's level is value / step + zero, rounded. Each has one number for each channel."""

    steps: np.ndarray
    zeros: np.ndarray


class _Filters(NamedTuple):
    peaks: np.ndarray  # (group, filter, channel in the group): the largest weight of each window
    taps: int


def best_grid(
    earlier: Observed, later: Observed, weights: Sequence[tuple[np.ndarray, int]], *, may_shift: bool
) -> Grid:
    """Each of `weights` comes with its number of groups.

    A range is judged by what it would clip of the `later` frames if only the `earlier` ones had set it. `may_shift`
    lets each channel have a zero point of its own, which a convolution's padding could not follow.
    """
    whole = earlier._replace(
        lowest=np.minimum(earlier.lowest, later.lowest), highest=np.maximum(earlier.highest, later.highest)
    )
    if not (earlier.fractions or later.fractions) and whole.lowest.min() == 0 and 127 < whole.highest.max() <= 255:
        return Grid(np.ones(len(whole.lowest)), np.zeros(len(whole.lowest)))  # a camera's bytes, which need no rounding
    by_group = [own.reshape(groups, len(own) // groups, own.shape[1], -1) for own, groups in weights]
    by_group = [_of_equal_results(own, later.variance) for own in by_group]
    filters = [_Filters(np.abs(own).max(3), own.shape[3]) for own in by_group]
    gains = sum(np.einsum("gfct,gfct->gc", own, own).ravel().astype(np.float64) for own in by_group)
    assert isinstance(gains, np.ndarray)
    tail, density = Tail(*map(np.concatenate, zip(*later.tails))), later.nonzero / later.positions
    variance = later.variance

    def noise_of_input(grid: Grid) -> float:
        """Zeros are exact, and so add no noise."""
        low, high = -grid.zeros * grid.steps, (HIGHEST_LEVEL - grid.zeros) * grid.steps
        clipped = tail.values - tail.values.clip(low[tail.channels], high[tail.channels])
        clipping = np.sum(gains[tail.channels] * tail.weights * clipped**2) / later.positions
        return float(np.sum(gains * density * grid.steps**2) / 12 + clipping)

    tried = []
    for powers in _POWERS:
        proportions = _proportions(earlier, gains, powers)
        of_weights = sum(_noise_of_weights(own, proportions, variance) for own in filters)
        for shifts in (False, True) if may_shift and earlier.lowest.any() else (False,):
            for stretch in _STRETCHES:
                noise = of_weights + noise_of_input(_grid(earlier, proportions, stretch, shifts=shifts))
                tried.append((noise / (_GAIN_WORTH_A_SHIFT if shifts else 1), powers, stretch, shifts))
    _, powers, stretch, shifts = min(tried)
    # Where each channel was seen only a few times, as in a policy, larger values are sure to come.
    stretch *= 1 + _HEADROOM / np.sqrt(earlier.positions + later.positions)
    return _grid(whole, _proportions(whole, gains, powers), stretch, shifts=shifts)


def _of_equal_results(by_group: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Scales the filters so that their results vary alike. Later layers amplify a faint result, so it matters too."""
    of_results = np.einsum("gfct,gfct,gc->gf", by_group, by_group, np.float32(variance.reshape(len(by_group), -1)))
    floor = 1e-3 * np.median(of_results) or of_results.max() or 1
    return by_group / np.sqrt(np.maximum(of_results, floor))[..., None, None]


def _proportions(seen: Observed, gains: np.ndarray, powers: tuple[float, float]) -> np.ndarray:
    def relative(sizes: np.ndarray) -> np.ndarray:
        """A channel that calibration never woke may yet wake, and is taken for a usual one."""
        if not sizes.any():
            return np.ones_like(sizes)
        return np.maximum(np.where(sizes > 0, sizes, np.median(sizes[sizes > 0])) / sizes.max(), _NARROWEST)

    ranges = seen.highest.astype(np.float64) - seen.lowest
    return relative(ranges) ** powers[0] / relative(np.sqrt(gains)) ** powers[1]


def _grid(seen: Observed, proportions: np.ndarray, stretch: float, *, shifts: bool) -> Grid:
    low, high = stretch * seen.lowest / proportions, stretch * seen.highest / proportions
    if not shifts:
        low, high = (np.full_like(low, end) for end in (low.min(), high.max()))
    spans = high - low
    # The room that a channel does not need is shared between its ends in proportion.
    zeros = np.rint(HIGHEST_LEVEL * np.divide(-low, spans, out=np.full_like(low, 0.5), where=spans > 0))
    return Grid(proportions * (spans.max() or 1) / HIGHEST_LEVEL, zeros)


def _noise_of_weights(filters: _Filters, steps: np.ndarray, variance: np.ndarray) -> float:
    """The mean of the input does not count, since the bias makes up for what the rounded weights do to it."""
    groups = len(filters.peaks)
    scales = (filters.peaks * steps.reshape(groups, 1, -1).astype(np.float32)).max(2) / LARGEST_WEIGHT
    energies = (variance / steps**2).reshape(groups, -1).sum(1, keepdims=True) * filters.taps
    return float(np.sum(scales.astype(np.float64) ** 2 * energies) / 12)

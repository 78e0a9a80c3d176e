"""How far an output may be from the reference's: by the reference's own noise, or by a tolerance."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..formats.precision import Precision
from . import compare
from .compare import Bound
from .lineage import QUIET_TRIALS, Lineage, is_quantised

WARP_TOLERANCE = 1e-3  # the share of pixels that may land on the other side of a rounding tie
# For when there is no reference to measure noise in.
PLAIN_TOLERANCES = {Precision.FP32: 1e-4, Precision.FP16: 1e-2, Precision.BF16: 8e-2, Precision.INT8: 1e-2}

# How many times further than in any trial an element may move.
_MARGINS = {Precision.FP32: 4, Precision.FP16: 6, Precision.BF16: 6, Precision.INT8: 6}
_MARGIN_OF_A_JUMP = 2  # which is as far under a real error as under a magnified one
_LOPSIDED = 0.75
_TIED_ROWS = 2  # on each side
_BY_WHOLE_PIXELS = 0.25  # of the largest value
# For each tie that one trial alone found, how many all of them may have missed. Magnified noise misses fewer.
_MISSED_TIES = {Precision.FP32: 0, Precision.FP16: 1 / 8, Precision.BF16: 1 / 8, Precision.INT8: 1}
_MOST_POOLING = 64  # a quiet element among loud ones, such as a score among boxes, keeps a limit near its own
_SMALLEST_GROUP = 8
_LARGEST_FLOAT32 = 1e38
_OWN_ROUNDING = 2.0**-15
# From one number of 16 bits to the next. All the trials may round to one, and an artifact to its neighbour.
_STEPS = {Precision.FP16: 2.0**-10, Precision.BF16: 2.0**-7}
_FLUSHED_TO_ZERO = 1e-18  # the root of what an engine may flush
_STRAYS, _REACH_OF_A_STRAY = 1e-5, 2  # the share of quantised elements that may go so many times further
_STEPS_IN_A_MEAN = 0.05
_TIPPED_IN_A_LAYER = 1e-3  # the share of a quantiser's results that may be so near a tie as to fall either way
_SMALLEST_NORMAL_HALF = 2.0**-14


def by_tolerance(values: np.ndarray, tolerance: float) -> Bound:
    """A share of the largest value or, for integers, the share of elements that may differ."""
    if values.dtype.kind != "f":
        return Bound(values.reshape(-1), 0, tolerance, spare_share=tolerance)
    return Bound(values.reshape(-1), tolerance * compare.scale_of(values), tolerance)


def at_least_plain(bound: Bound) -> Bound:
    if bound.values.dtype.kind != "f":
        return bound
    plain = by_tolerance(bound.values, PLAIN_TOLERANCES[Precision.FP32])
    return replace(bound, limits=np.maximum(bound.limits, plain.limits))


def by_element(values: np.ndarray, tolerance: float, *, plus: float = 0, at_least: float = 0) -> Bound:
    """A share of each element's own size. Integers are exact."""
    flat = values.reshape(-1)
    if flat.dtype.kind != "f":
        return Bound(flat, 0, tolerance)
    size = np.nan_to_num(np.abs(flat), posinf=0)
    return Bound(flat, tolerance * np.maximum(size + plus, at_least), tolerance)


def around(output: np.ndarray, first: Sequence[Bound], second: Sequence[Bound]) -> list[Bound]:
    """Two right artifacts may be on opposite sides of the reference, so their limits add up."""
    bounds = []
    for ours in first:
        alike = (bound for bound in second if (bound.averaged, bound.stride) == (ours.averaged, ours.stride))
        theirs = next(alike, ours)
        widths, spare_share = ours.limits + theirs.limits, ours.spare_share + theirs.spare_share
        bounds.append(replace(ours, values=ours.taken_from(output), limits=widths, spare_share=spare_share))
    return bounds


def by_noise(
    values: np.ndarray, trials: Sequence[np.ndarray], stepped: Sequence[np.ndarray], lineage: Lineage
) -> list[Bound]:
    """`trials` are the output under noise, and `stepped` with its last quantisers a few steps off."""
    precision, trials = lineage.precision, trials[: lineage.trials]
    if values.dtype.kind != "f" and not (precision is Precision.INT8 and is_quantised(values)):
        return [_by_ties(values, trials, stepped, lineage)]
    moved, left_domain = _movement(values, trials)
    size = np.nan_to_num(np.abs(values, dtype=_real_type(values)), posinf=0)
    floor = _STEPS.get(precision, _OWN_ROUNDING) * size + np.float32(_FLUSHED_TO_ZERO)
    if left_domain.any():
        floor = floor + left_domain * np.float32(PLAIN_TOLERANCES[precision] * compare.scale_of(values))
    if precision is Precision.INT8 or (precision is Precision.FP32 and lineage.rounded):
        return _by_quantisation(values, trials, stepped, moved, floor)
    pooled = _pooled(moved)
    unit = np.clip(pooled, moved, _MOST_POOLING * moved.astype(np.float64))
    if precision.has_16_bits and not lineage.jumps:
        # What a Relu held at zero in these few quiet trials may yet be just awake in an artifact.
        unit = np.where(moved > 0, unit, np.where(pooled > 0, pooled, moved.mean(dtype=np.float64)))
    limits = (_MARGIN_OF_A_JUMP if lineage.jumps and precision.has_16_bits else _MARGINS[precision]) * unit
    if precision.has_16_bits or lineage.jumps:
        limits = np.maximum(limits, _MARGIN_OF_A_JUMP * _furthest_if_lopsided(values, trials, moved))
    bounds = [Bound(values.reshape(-1), _finite(limits + floor))]
    if precision.has_16_bits and lineage.ranks:
        # In fp16 most ranks are near a tie. Rows that only trade places leave the columns' means alone.
        bounds += _of_means(values, trials, _MARGIN_OF_A_JUMP, floor, np.zeros(()))
    return bounds


def without_trials(values: np.ndarray, stored: np.dtype, floats: Precision, *, has_quantisers: bool) -> list[Bound]:
    """For the result of one layer. These limits need no trials, and are narrower than the trials' usually are."""
    flat = values.reshape(-1)
    if has_quantisers and is_quantised(values):
        return [Bound(flat, 0, spare_share=_TIPPED_IN_A_LAYER), Bound(flat, 1)]
    if flat.dtype.kind != "f":
        return [Bound(flat, 0)]
    size = np.nan_to_num(np.abs(values), posinf=0)
    widths = (size + _typical(size)) * (2 * _STEPS[floats] if floats.has_16_bits else _OWN_ROUNDING)
    return [as_stored(Bound(flat, _finite(widths)), stored)]


def as_stored(bound: Bound, dtype: np.dtype) -> Bound:
    """A device may flush the smallest halves to zero when it stores them."""
    return replace(bound, limits=bound.limits + _SMALLEST_NORMAL_HALF) if dtype == np.float16 else bound


def _typical(sizes: np.ndarray) -> np.ndarray:
    """The mean size in the quietest group that each element is in."""
    return functools.reduce(np.minimum, (sizes.mean(axes, keepdims=True) for axes in _other_axes(sizes.shape)))


def is_chaotic(values: np.ndarray, trials: Sequence[np.ndarray], lineage: Lineage) -> bool:
    """A trial that reads another pixel altogether may find the same colour there, where an artifact meets an edge."""
    is_smooth = lineage.sampled and not lineage.jumps and values.dtype.kind == "f"
    return is_smooth and _movement(values, trials)[0].max() > _BY_WHOLE_PIXELS * compare.scale_of(values)


def _real_type(values: np.ndarray) -> np.dtype:
    return np.result_type(values, np.float32)


def _finite(limits: np.ndarray) -> np.ndarray:
    """No limit lets a NaN or an infinity pass for a number."""
    if np.max(limits, initial=0) > _LARGEST_FLOAT32:
        return np.minimum(limits, np.finfo(np.float64).max / 2, dtype=np.float64).reshape(-1)
    return np.asarray(limits, np.float32).reshape(-1)


def _movement(values: np.ndarray, trials: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The furthest that each element moved, and whether noise took it to NaN or infinity, which measures nothing."""
    moved, left_domain = np.zeros(values.shape, _real_type(values)), np.zeros(values.shape, bool)
    for trial in trials:
        apart = compare.distance(trial, values)
        measured = np.isfinite(apart)
        np.maximum(moved, apart, out=moved, where=measured)
        left_domain |= ~measured
    return moved, left_domain


def _other_axes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The ways to group elements: all together, or by channel, by row and so on, where each group is large enough."""
    axes, count = range(len(shape)), int(np.prod(shape))
    kept = [axis for axis in axes if shape[axis] > 1 and count // shape[axis] >= _SMALLEST_GROUP]
    return [tuple(axes), *(tuple(other for other in axes if other != axis) for axis in kept)]


def _pooled(moved: np.ndarray) -> np.ndarray:
    """A few trials say little of one element, so take the noise of the quietest group that it is in."""
    squares, quietest = np.square(moved, dtype=np.float64), np.array(np.inf)
    for axes in _other_axes(moved.shape):
        quietest = np.minimum(quietest, squares.mean(axes, keepdims=True))
    return np.sqrt(quietest)


def _furthest_if_lopsided(values: np.ndarray, trials: Sequence[np.ndarray], moved: np.ndarray) -> np.ndarray:
    """An element that mirrored noise does not move back as far has jumped, or lies on a steep curve.

    Its own trials then say little of how far it can go, so it gets the furthest move in its quietest group.
    """
    lopsided = np.zeros(values.shape, bool)
    with np.errstate(invalid="ignore", over="ignore"):
        for trial, mirrored in zip(trials[::2], trials[1::2]):
            lopsided |= np.abs((trial - values) + (mirrored - values)) > _LOPSIDED * moved
    return np.where(lopsided, _furthest_nearby(moved), 0)


def _furthest_nearby(moved: np.ndarray) -> np.ndarray:
    furthest = _MOST_POOLING * moved.astype(np.float64)
    for axes in _other_axes(moved.shape):
        furthest = np.minimum(furthest, moved.max(axes, keepdims=True))
    return furthest


def _by_ties(
    values: np.ndarray, trials: Sequence[np.ndarray], stepped: Sequence[np.ndarray], lineage: Lineage
) -> Bound:
    """An integer is exact, except where noise changed it. There an index may be any other, a quantity a near one."""
    changes = np.sum([trial != values for trial in trials], axis=0)
    moved, stepped_by = _movement(values, trials)[0], _movement(values, stepped)[0]
    widths = _MARGINS[lineage.precision] * _movement(values, trials[:QUIET_TRIALS])[0] + moved + stepped_by
    limits = np.where(_with_neighbours(widths > 0), np.inf, 0) if lineage.ranks else widths
    missed = float(np.mean(changes == 1)) * _MISSED_TIES[lineage.precision]
    return Bound(values.reshape(-1), limits.astype(np.float32).reshape(-1), spare_share=missed)


def _with_neighbours(changed: np.ndarray) -> np.ndarray:
    """Where several rows tie, a label may come out the same in every trial, though its row does not."""
    spread = np.convolve(changed.reshape(-1), np.ones(2 * _TIED_ROWS + 1))[_TIED_ROWS:-_TIED_ROWS]
    return (spread > 0).reshape(changed.shape)


def _by_quantisation(
    values: np.ndarray,
    trials: Sequence[np.ndarray],
    stepped: Sequence[np.ndarray],
    moved: np.ndarray,
    floor: np.ndarray,
) -> list[Bound]:
    """One rounding that tips over tips others in the next layer, until any element may be some steps off.

    Such errors cancel in a channel's mean, and a fault's do not, so the means are bounded too.
    """
    margin = _MARGINS[Precision.INT8]
    steps = _movement(values, stepped)[0]
    if not np.any(moved > steps / 16, where=steps > 0):
        steps = np.zeros_like(steps)  # nothing tipped over
    widths = np.maximum(margin * np.maximum(moved, _pooled(moved)), _MARGIN_OF_A_JUMP * _furthest_nearby(moved))
    elements = Bound(values.reshape(-1), _finite(widths + steps + floor))
    if steps.any() and values.size * _STRAYS >= 1:
        # Such an avalanche has a long tail, of which a few trials show little.
        furthest = replace(elements, limits=_finite(_REACH_OF_A_STRAY * widths + steps + floor))
        return [replace(elements, spare_share=_STRAYS), furthest, *_of_means(values, trials, margin, floor, steps)]
    return [elements, *_of_means(values, trials, margin, floor, steps)]


def _of_means(
    values: np.ndarray, trials: Sequence[np.ndarray], margin: float, floor: np.ndarray, steps: np.ndarray
) -> list[Bound]:
    bounds = []
    for axes in _other_axes(values.shape) if values.size >= _SMALLEST_GROUP else ():
        centre = compare.means(values, axes)
        drift = _movement(centre, [compare.means(trial, axes) for trial in trials])[0]
        # However few the elements, one of them may be all its steps off.
        slack = compare.means(max(_STEPS_IN_A_MEAN, centre.size / values.size) * steps + floor, axes)
        limits = margin * np.maximum(drift, _pooled(drift)) + slack
        bounds.append(Bound(centre.reshape(-1), _finite(limits), averaged=axes))
    return bounds

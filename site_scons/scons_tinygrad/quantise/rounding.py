"""Rounds weights to small integers. Matrices here have a row for each filter, and a column for each channel."""

import math
from typing import NamedTuple

import numpy as np

from .activations import LARGEST_WEIGHT

_SHRINKS = (1, 0.94, 0.88, 1.07)  # of a block's scale, for 4 bits
_ELEMENTS_AT_ONCE = 1 << 20
MOST_CHANNELS = 8192  # for which the input's correlations are worth their cubic cost
_CHANNELS_AT_ONCE = 64
_NEIGHBOURS_LIKENESS, _MOST_TAPS = 0.8, 2048


class Rounded(NamedTuple):
    levels: np.ndarray  # int8, in the weights' shape
    scales: np.ndarray  # of each filter, or of each block of each filter


def moments_of(rows: np.ndarray) -> np.ndarray | None:
    """Returns the mean products of each pair of channels, or None if there are too many channels."""
    count, channels = rows.shape
    if count < 2 or channels > MOST_CHANNELS:
        return None
    moments = (rows.T @ rows).astype(np.float64) / count
    sizes = np.diag(moments).copy()
    # With few rows for so many channels, most of what they seem to share is chance.
    moments[np.diag_indices(channels)] += sizes * (0.01 + channels / count / 2) + 1e-4 * sizes.mean() + 1e-30
    return moments


def _moments_of_window(sides: tuple[int, ...]) -> np.ndarray:
    """A convolution's taps are taken to be the more alike the nearer they are."""
    places = np.indices(sides).reshape(len(sides), -1)
    return _NEIGHBOURS_LIKENESS ** np.abs(places[:, :, None] - places[:, None]).sum(0)


class _Correlations:
    """How a layer's inputs vary together, by which one weight can make up for the rounding of another (GPTQ)."""

    def __init__(self, moments: np.ndarray) -> None:
        self._order = np.argsort(np.diag(moments), kind="stable")
        factor = np.linalg.cholesky(moments[np.ix_(self._order, self._order)])
        self._feedback = (factor / np.diag(factor)).astype(np.float32)

    def rounded(self, weights: np.ndarray, scales: np.ndarray, lowest: int, highest: int) -> np.ndarray:
        """Rounds the channels from the largest down. Each takes on what it can of the errors so far."""
        wanted, steps = weights.T[self._order], np.broadcast_to(scales, weights.shape).T[self._order]
        errors, levels = np.zeros_like(wanted), np.empty(wanted.shape, np.int8)
        for stop in range(len(wanted), 0, -_CHANNELS_AT_ONCE):
            start = max(stop - _CHANNELS_AT_ONCE, 0)
            aims = wanted[start:stop] + self._feedback[stop:, start:stop].T @ errors[stop:]
            for channel in reversed(range(start, stop)):
                aim = aims[channel - start] + self._feedback[channel + 1 : stop, channel] @ errors[channel + 1 : stop]
                levels[self._order[channel]] = level = np.rint(aim / steps[channel]).clip(lowest, highest)
                errors[channel] = wanted[channel] - level * steps[channel]
        return np.ascontiguousarray(levels.T)


def _levels(
    weights: np.ndarray, scales: np.ndarray, lowest: int, highest: int, moments: np.ndarray | None
) -> np.ndarray:
    if moments is not None:
        return _Correlations(moments).rounded(weights, scales, lowest, highest)
    return np.rint(weights / scales).clip(lowest, highest).astype(np.int8, order="C")


def _usable(scales: np.ndarray) -> np.ndarray:
    """Weights that are all zeros may have any scale. Subnormal numbers are slow, so none is one."""
    return np.where(np.abs(scales) < 1e-30, np.float32(1e-30), scales)


def by_filter(weights: np.ndarray, of_channels: np.ndarray | None) -> Rounded:
    """Returns symmetric bytes, which every integer instruction takes with no further sums.

    `of_channels` are the moments of the channels that each filter reads, if they are known.
    """
    matrix, window = weights.reshape(len(weights), -1), weights.shape[2:]
    of_rows = scales = _usable(np.abs(matrix).max(1) / LARGEST_WEIGHT)
    if (taps := math.prod(window)) == 1:
        moments = of_channels
    elif of_channels is not None and matrix.shape[1] <= _MOST_TAPS:
        moments = np.kron(of_channels, _moments_of_window(window))
    else:  # each channel's window is rounded by itself
        matrix, of_rows = weights.reshape(-1, taps), scales.repeat(weights.shape[1])
        moments = _moments_of_window(window) if taps <= _MOST_TAPS else None
    levels = _levels(matrix, of_rows[:, None], -LARGEST_WEIGHT, LARGEST_WEIGHT, moments)
    return Rounded(levels.reshape(weights.shape), scales)


def by_block(matrix: np.ndarray, bits: int, block: int, scale_type: np.dtype, moments: np.ndarray | None) -> Rounded:
    """A block's largest weight gets the lowest level, which has no positive twin. So a scale may be negative."""
    (filters, channels), lowest = matrix.shape, -(1 << bits - 1)
    parts = np.array_split(matrix, min(-(-matrix.size // _ELEMENTS_AT_ONCE), filters))
    found = np.concatenate(
        [_scales_of_blocks(part, block, lowest, _SHRINKS[: 1 if bits > 4 else None]) for part in parts]
    )
    scales = found.astype(scale_type)
    of_weights = _usable(scales.astype(np.float32)).repeat(block, 1)[:, :channels]
    return Rounded(_levels(matrix, of_weights, lowest, -lowest - 1, moments), scales)


def _scales_of_blocks(matrix: np.ndarray, block: int, lowest: int, shrinks: tuple[float, ...]) -> np.ndarray:
    blocks = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % block)]).reshape(len(matrix), -1, block)
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2)
    tried = np.stack([_usable(extremes * np.float32(shrink / lowest)) for shrink in shrinks])
    errors = [np.square(np.rint(blocks / own).clip(lowest, -lowest - 1) * own - blocks).sum(2) for own in tried]
    return np.take_along_axis(tried[..., 0], np.argmin(errors, 0)[None], 0)[0]

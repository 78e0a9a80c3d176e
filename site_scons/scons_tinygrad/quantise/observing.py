"""What calibration learns of the tensors that one layer multiplies, channel by channel."""

from typing import NamedTuple

import numpy as np

TAIL_START = 0.6  # of a channel's range. No range that is tried is narrower
_LONGEST_TAIL = 1 << 12  # elements of one tensor in one frame


class Tail(NamedTuple):
    """Values near or beyond the ends of their channels' ranges, which a quantiser might clip."""

    channels: np.ndarray
    values: np.ndarray
    weights: np.ndarray  # how many elements each stands for


class Observed(NamedTuple):
    """Of one tensor in one frame, or of several together. The ranges include zero."""

    lowest: np.ndarray
    highest: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    nonzero: np.ndarray
    positions: int  # the elements of each channel
    fractions: int  # the tensors that hold a number which is not whole
    rows: list[np.ndarray]  # some of those positions, with all their channels
    tails: list[Tail]

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.positions

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.squares / self.positions - self.mean**2, 0)

    @property
    def is_finite(self) -> bool:
        return bool(self.positions and np.isfinite(self.squares).all())


def joined(first: Observed | None, second: Observed) -> Observed:
    if first is None:
        return second
    return Observed(
        np.minimum(first.lowest, second.lowest),
        np.maximum(first.highest, second.highest),
        *(own + other for own, other in zip(first[2:], second[2:])),  # type: ignore[arg-type, operator]
    )


def observed(tensor: np.ndarray, axis: int, rows: int, seed: int, earlier: Observed | None) -> Observed:
    """The tail is taken beside the ranges of `earlier` frames, so it shows what those would clip of a new one."""
    x, random = np.moveaxis(tensor, axis, 0).reshape(tensor.shape[axis], -1), np.random.default_rng(seed)
    chosen = random.choice(x.shape[1], min(rows, x.shape[1]), replace=False)
    with np.errstate(all="ignore"):
        return Observed(
            x.min(1, initial=0),
            x.max(1, initial=0),
            x.sum(1).astype(np.float64),
            np.einsum("ij,ij->i", x, x).astype(np.float64),
            np.count_nonzero(x, axis=1),
            x.shape[1],
            int(any((own != np.rint(own)).any() for own in (x[:, ::97], x))),
            [x[:, chosen].T] if rows else [],
            [_tail(x, earlier, random)] if earlier else [],
        )


def _tail(x: np.ndarray, earlier: Observed, random: np.random.Generator) -> Tail:
    low, high = earlier.lowest[:, None], earlier.highest[:, None]
    channels, positions = np.nonzero((x < TAIL_START * low) | (x > TAIL_START * high))
    values = x[channels, positions]
    # The few values beyond the range cost the most, so they are sampled apart from the many within it.
    is_beyond, parts = (values < low[channels, 0]) | (values > high[channels, 0]), []
    for places in (np.flatnonzero(is_beyond), np.flatnonzero(~is_beyond)):
        kept = random.choice(places, _LONGEST_TAIL, replace=False) if len(places) > _LONGEST_TAIL else places
        weights = np.full(len(kept), len(places) / max(len(kept), 1), np.float32)
        parts.append((channels[kept].astype(np.int32), values[kept], weights))
    return Tail(*map(np.concatenate, zip(*parts)))

"""The primitives whose work depends on the data, so that no fixed formula has their complexity."""

from dataclasses import dataclass

import numpy as np

from .combiner import Combiner
from .dtypes import FLOAT, INT32
from .graph import Primitive, Shape, Value


@dataclass(frozen=True)
class Suppress(Primitive):
    """For each batch and class, the boxes that greedy suppression keeps, from the best on, and then -1.

    A box is its two low ends and its two high ones. Only a score above the threshold counts, and the earlier of two
    equal ones wins.
    """

    most: int

    def result(self, boxes: Value, scores: Value, most_overlap: Value, threshold: Value) -> tuple[Shape, np.dtype]:
        batches, classes, count = scores.shape
        if boxes.shape != (batches, count, 4) or {x.dtype for x in (boxes, scores, most_overlap, threshold)} != {FLOAT}:
            raise ValueError("it takes float32 boxes that match its scores")
        return (batches * classes, self.most), INT32

    def evaluate(
        self, boxes: np.ndarray, scores: np.ndarray, most_overlap: np.ndarray, threshold: np.ndarray
    ) -> np.ndarray:
        kept = np.full((*scores.shape[:2], self.most), -1, INT32)
        for batch, kind in np.ndindex(*scores.shape[:2]):
            order = np.argsort(-scores[batch, kind], kind="stable")
            left = order[scores[batch, kind, order] > threshold]
            for place in range(self.most):
                if len(left):
                    kept[batch, kind, place], left = left[0], left[1:]
                    left = left[~(_overlaps(boxes[batch, left], boxes[batch, kept[batch, kind, place]]) > most_overlap)]
        return kept.reshape(-1, self.most)


def _overlaps(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        sides = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
        shared, areas = sides.prod(1), (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod()
        return np.where((sides > 0).all(1), shared / (areas - shared), np.nan)


@dataclass(frozen=True)
class PoolRegions(Primitive):
    """RoiAlign, from (batch, row, column, channel) to (region, row, column, channel).

    A region is the top, the left, the height and the width of its first bin, in pixels.
    """

    bins: tuple[int, int]
    samples: int  # along each side of a bin. With 0 there is one for each pixel that it spans
    combiner: Combiner  # a sum is divided by the count. A maximum is of the weighted corners, as in ONNX

    def result(self, image: Value, regions: Value, batches: Value) -> tuple[Shape, np.dtype]:
        if image.rank != 4 or regions.shape != (*batches.shape, 4) or regions.dtype != image.dtype:
            raise ValueError("its regions do not suit its image")
        return (regions.shape[0], *self.bins, image.shape[3]), image.dtype

    def evaluate(self, image: np.ndarray, regions: np.ndarray, batches: np.ndarray) -> np.ndarray:
        result = np.zeros((len(regions), *self.bins, image.shape[3]), image.dtype)
        for pooled, region, pixels in zip(result, regions, image.take(batches, 0, mode="clip")):
            (rows, down, has_row), (columns, across, has_column) = (
                self._taps(region[axis], region[axis + 2], self.bins[axis], pixels.shape[axis]) for axis in (0, 1)
            )
            if rows.size and columns.size:
                weights = down[:, None, :, None, None] * across[None, :, None, :, None]
                is_inside = has_row[:, None, :, None, None] & has_column[None, :, None, :, None]
                terms = np.where(is_inside, pixels[rows[:, None, :, None], columns[None, :, None, :]], 0) * weights
                pooled[...] = 4 * terms.mean((2, 3)) if self.combiner is Combiner.SUM else terms.max((2, 3))
        return result

    def _taps(self, start: float, size: float, bins: int, side: int) -> tuple[np.ndarray, ...]:
        """For each bin, the pixels on both sides of each sample, their weights, and whether the sample is inside."""
        count = self.samples or max(int(np.ceil(size)), 0)
        places = start + (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / max(count, 1)) * size
        is_inside, places = (places >= -1) & (places <= side), places.clip(0, side - 1)
        low = places.astype(int)
        weights = np.hstack([low + 1 - places, places - low])
        return np.hstack([low, np.minimum(low + 1, side - 1)]), weights, np.hstack([is_inside, is_inside])

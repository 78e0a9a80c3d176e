"""The parts of a camera frame that a warp reads, so that only those are uploaded."""

import math
from typing import NamedTuple

import numpy as np

from ...formats.warp import Warp

_ROUNDING = 2.0**-21  # of the few float32 operations that give a coordinate, with room to spare
_NEARLY_WHOLE = 0.85  # of a row. Whole rows are one run, which is copied faster
_MARGIN = 4  # pixels: one for that rounding, and the rest for the nearest pixel of chroma


class Rectangle(NamedTuple):
    """Of a frame's bytes."""

    start: int
    width: int
    height: int
    stride: int

    def within(self, frame: np.ndarray) -> np.ndarray:
        return np.ndarray((self.height, self.width), np.uint8, frame, self.start, (self.stride, 1))


def rectangles_read(warp: Warp, matrix: np.ndarray) -> list[Rectangle]:
    frame, corners = warp.frame, _corners(warp, matrix.tolist())
    (left, right), (top, bottom) = (
        _span([corner[axis] for corner in corners], side) if corners else (0, side)
        for axis, side in enumerate((frame.width, frame.height))
    )
    if right - left > _NEARLY_WHOLE * frame.stride:
        left, right = 0, frame.stride
    luma = Rectangle(top * frame.stride + left, right - left, bottom - top, frame.stride)
    chroma = Rectangle(
        frame.uv_offset + top // 2 * frame.stride + left, right - left, (bottom - top) // 2, frame.stride
    )
    return [luma] if warp.frame_skip is None else [luma, chroma]


def _corners(warp: Warp, rows: list[list[float]]) -> list[tuple[float, float]]:
    """Where the result's corners come from. None if the rest need not lie between them, or rounding could be large."""
    points = [(x, y) for x in (0, warp.width) for y in (0, warp.height)]
    across, down, depths = ([a * x + b * y + c for x, y in points] for a, b, c in rows)
    *sizes, deepest = (abs(a) * warp.width + abs(b) * warp.height + abs(c) for a, b, c in rows)
    nearest = min(map(abs, depths))
    is_ordinary = sum(sizes) + deepest < 1e30 and nearest > 1e-30  # which a NaN is not
    if not is_ordinary or min(depths) < 0 < max(depths):
        return []
    if _ROUNDING * (max(sizes) / nearest + 1) * (1 + deepest / nearest) > 1:
        return []
    return [(x / depth, y / depth) for x, y, depth in zip(across, down, depths)]


def _span(places: list[float], side: int) -> tuple[int, int]:
    """Even ends, around the places and within the side. A warp takes the nearest edge for what lies outside."""
    first, end = math.floor(min(places)) - _MARGIN, math.ceil(max(places)) + _MARGIN + 1
    return min(max(first, 0), side - 2) // 2 * 2, min(max(end + end % 2, 2), side)

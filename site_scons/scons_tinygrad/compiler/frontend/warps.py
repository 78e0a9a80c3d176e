"""A camera warp as a Graph."""

from dataclasses import dataclass

import numpy as np

from ...formats.warp import NEUTRAL_CHROMA, View, Warp
from ..ir import formulas, functions, tensors
from ..ir.dtypes import FLOAT, INT32
from ..ir.graph import Graph, Value, coming_from, constant
from ..ir.pictures import entries_of

# Chroma is warped at half size.
_CHROMA_SCALES = ((1, 1, 0.5), (1, 1, 0.5), (2, 2, 1))


@dataclass(frozen=True)
class _Camera:
    name: str
    memory: Value  # flat, and perhaps with other cameras' frames
    start: int
    matrix: Value

    @staticmethod
    def of(warp: Warp, view: View, inputs: dict[str, Value]) -> "_Camera":
        frame, matrix = inputs[view.frame], inputs[view.matrix]
        if view.row is None:
            return _Camera(view.frame, frame, 0, matrix)
        start = view.row * warp.frame.size
        return _Camera(view.frame, tensors.reshape(frame, (-1,)), start, tensors.at(matrix, 0, view.row))

    def bytes_at(self, places: Value) -> Value:
        return tensors.look_up(self.memory, places + self.start if self.start else places)


def graph_of(warp: Warp) -> Graph:
    inputs = {spec.name: Value(spec.shape, np.dtype(spec.dtype)) for spec in warp.interface("").inputs}
    cameras = [_Camera.of(warp, view, inputs) for view in warp.views]
    if warp.is_luma:
        x, y = (tensors.count_up((warp.height, warp.width), axis, FLOAT) for axis in (1, 0))
        with coming_from(["luma"]):
            return Graph(inputs, {"luma": tensors.reshape(_luma(warp, cameras[0], x, y), (1, -1))})
    if warp.frame_skip is None:
        with coming_from(["warped"]):
            planes = tensors.concat([plane for camera in cameras for plane in _planes(warp, camera)], 0)
            return Graph(inputs, {"warped": tensors.reshape(planes, (-1, *warp.planes_shape))})
    outputs: dict[str, Value] = {}
    for prefix, camera in zip(("", "big_"), cameras):
        queue = inputs[f"{prefix}queue"]
        with coming_from([camera.name]):
            newest = tensors.concat(_planes(warp, camera), 0)
        with coming_from([f"{prefix}queue"]):
            new_queue = tensors.concat([tensors.cut(queue, 0, newest.shape[0]), newest], 0)
            frames = tensors.reshape(new_queue, (-1, *newest.shape))
            ends = (
                tensors.cut(frames, 0, step=warp.frame_skip)
                if warp.frame_skip
                else tensors.broadcast(frames, (2, *newest.shape))
            )
            outputs |= {
                f"new_{prefix}queue": new_queue,
                f"{prefix}pair": tensors.reshape(ends, (1, -1, *newest.shape[1:])),
            }
    return Graph(inputs, outputs)


def _planes(warp: Warp, camera: _Camera) -> list[Value]:
    """Luma dealt into four planes by the parity of its column and its row, then U and V."""
    _, height, width = warp.planes_shape
    x = constant(2 * np.arange(width) + np.array([0, 0, 1, 1])[:, None, None], FLOAT)
    y = constant(2 * np.arange(height)[:, None] + np.array([0, 1, 0, 1])[:, None, None], FLOAT)
    luma = _luma(warp, camera, x, y)
    x, y = (tensors.count_up((1, height, width), axis, FLOAT) for axis in (2, 1))
    rows = [[entry * scale for entry, scale in zip(*pair)] for pair in zip(entries_of(camera.matrix), _CHROMA_SCALES)]
    column, row, is_inside = _source_pixels(rows, x, y, warp.frame.width // 2, warp.frame.height // 2)
    u_places = tensors.reshape(row * warp.frame.stride + column * 2 + warp.frame.uv_offset, (1, height, width))
    chroma = [camera.bytes_at(places) for places in (u_places, u_places + 1)]
    if warp.border is not None:
        chroma = [is_inside.select(plane, NEUTRAL_CHROMA) for plane in chroma]
    return [luma, *chroma]


def _luma(warp: Warp, camera: _Camera, x: Value, y: Value) -> Value:
    column, row, is_inside = _source_pixels(entries_of(camera.matrix), x, y, warp.frame.width, warp.frame.height)
    pixels = camera.bytes_at(row * warp.frame.stride + column)
    return pixels if warp.border is None else is_inside.select(pixels, warp.border)


def _source_pixels(rows: list[list[Value]], x: Value, y: Value, width: int, height: int) -> tuple[Value, Value, Value]:
    """The column and the row, clamped to the image, and whether they were inside it. A NaN is outside, at 0."""
    across, down, depth = (first * x + second * y + third for first, second, third in rows)
    across, down = formulas.nearest_quotient(across, depth), formulas.nearest_quotient(down, depth)
    is_inside = (across > -1) & (across < width) & (down > -1) & (down < height)
    column, row = (
        functions.at_most((place > 0).select(place, 0), size - 1).convert(INT32)
        for place, size in ((across, width), (down, height))
    )
    return column, row, is_inside

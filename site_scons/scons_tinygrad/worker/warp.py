"""Traces a camera warp: C on the CPU, and tensors elsewhere."""

from typing import Any

import numpy as np

from ..adapter import tensors
from ..formats.warp import NEUTRAL_CHROMA, Warp
from .cpu import linker
from .cpu import warp as cpu_warp
from .session import Session
from .traced import Traced


def trace(warp: Warp, session: Session) -> Traced:
    traced = Traced(*warp.tensors(session.device))
    stages = []
    if session.optimizes:
        names = ([spec.name for spec in specs] for specs in (traced.outputs, traced.inputs))
        stages.append(linker.LinkedStage("warp", cpu_warp.steps(warp, session.clang.machine), *names))

    def function(inputs: dict[str, Any]) -> Any:
        if stages:
            results = stages[0].call(
                [tensors.empty(spec.shape, np.uint8, "CPU") for spec in traced.outputs], list(inputs.values())
            )
        else:
            results = _as_tensors(warp, inputs)
        return tuple(results) if len(results) > 1 else results[0]

    traced.capture(session, function, stages, by_keyword=False)
    return traced


def _as_tensors(warp: Warp, inputs: dict[str, Any]) -> list[Any]:
    device = inputs["frame"].device
    if warp.frame_skip is None:
        luma = _sample(warp, inputs["frame"], inputs["M"], chroma=False)
        return [tensors.own_copy(luma.reshape(1, -1), device)]
    results, (planes, height, width) = [], warp.planes_shape
    for prefix in ("", "big_"):
        queue, frame, matrix = (inputs[prefix + name] for name in ("queue", "frame", "M"))
        luma = (
            _sample(warp, frame, matrix, chroma=False)
            .reshape(height, 2, width, 2)
            .permute(3, 1, 0, 2)
            .reshape(4, height, width)
        )
        newest = luma.contiguous().cat(_sample(warp, frame, matrix, chroma=True).contiguous())
        new_queue = tensors.own_copy(queue[planes:].cat(newest) if warp.frame_skip else newest, device)
        pair = new_queue[:planes].cat(new_queue[-planes:]).reshape(1, 2 * planes, height, width)
        results += [new_queue, tensors.own_copy(pair, device)]
    return results


def _sample(warp: Warp, frame: Any, matrix: Any, *, chroma: bool) -> Any:
    shrink, layout = 2 if chroma else 1, warp.frame
    m = [
        matrix[row, column] * (scale if chroma else 1)
        for row, scales in enumerate(((1, 1, 0.5), (1, 1, 0.5), (2, 2, 1)))
        for column, scale in enumerate(scales)
    ]
    x, y = (tensors.count_up(side // shrink, frame.device).float() for side in (warp.width, warp.height))
    x, y = x.reshape(1, 1, -1), y.reshape(1, -1, 1)
    depth, columns, rows = m[6] * x + m[7] * y + m[8], layout.width // shrink, layout.height // shrink
    across = _nearest(m[0] * x + m[1] * y + m[2], depth, columns)
    down = _nearest(m[3] * x + m[4] * y + m[5], depth, rows)
    place = down.clip(0, rows - 1) * layout.stride + across.clip(0, columns - 1) * shrink
    if chroma:
        place = place + layout.uv_offset + tensors.count_up(2, frame.device).reshape(2, 1, 1)
    pixels = frame[place.flatten()].reshape(place.shape)
    if warp.border is None:
        return pixels
    inside = (across >= 0) & (across < columns) & (down >= 0) & (down < rows)
    return inside.where(pixels, NEUTRAL_CHROMA if chroma else warp.border).cast(tensors.dtypes.uint8)


def _nearest(numerator: Any, denominator: Any, limit: int) -> Any:
    """Rounds a quotient half to even. A NaN, or anything far outside, lands just outside.

    tinygrad divides by multiplying with a reciprocal, which moves exact ties, so the remainder decides.
    """
    quotient = numerator / denominator
    bounded = (quotient > -2).where((quotient < limit).where(quotient, limit), -2)
    below = (bounded + 2).cast(tensors.dtypes.int32) - 2
    excess = 2 * (numerator - below.float() * denominator) - denominator
    excess = (denominator < 0).where(-excess, excess)
    return below + ((excess > 0) | ((excess == 0) & (below & 1 == 1))).cast(tensors.dtypes.int32)

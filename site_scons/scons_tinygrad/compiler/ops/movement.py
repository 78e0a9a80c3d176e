"""Operators that move elements to places which are known at build time."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..ir import tensors
from ..ir.dtypes import INT64, Unsupported
from ..ir.graph import Value, constant
from ..ir.tensors import axis_of
from .indexing import gather_elements
from .registry import operator


@operator("Reshape", fixed=["shape"])
def reshape(x: Value, shape: Sequence[int], *, allowzero: int = 0) -> Value:
    return tensors.reshape(
        x, (x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape))
    )


@operator("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    return tensors.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", fixed=["axes"])
def squeeze(x: Value, axes: Sequence[int] | None = None) -> Value:
    single = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = [axis_of(x, axis) for axis in np.ravel(axes)] if axes is not None and np.size(axes) else single
    return tensors.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


@operator("Unsqueeze", fixed=["axes"])
def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    shape = list(x.shape)
    for axis in sorted(axis_of(x, axis, np.size(axes)) for axis in np.ravel(axes)):
        shape.insert(axis, 1)
    return tensors.reshape(x, shape)


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return tensors.transpose(x, perm or reversed(range(x.rank)))


@operator("Expand", fixed=["shape"])
def expand(x: Value, shape: Sequence[int]) -> Value:
    return tensors.broadcast(x, np.broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile", since=6, fixed=["repeats"])
def tile(x: Value, repeats: Sequence[int]) -> Value:
    return tensors.repeat(x, repeats, each=False)


@operator("Concat")
def concat(*parts: Value, axis: int = 1) -> Value:
    return tensors.concat(parts, axis)


@operator("Slice", fixed=["starts", "ends", "axes", "steps"])
def sliced(
    x: Value,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Value:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        # Going backward from before the first element, ONNX takes that element, and Python none.
        x = tensors.cut(x, axis, max(start, -x.shape[axis]), end, step)
    return x


@operator("Split", fixed=["split"])
def split(
    x: Value, split: Sequence[int] | None = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    length = x.shape[axis_of(x, axis)]
    if num_outputs not in (None, outputs):
        raise ValueError(f"its num_outputs is {num_outputs}, and it has {outputs}")
    if split and sum(split) != length:
        raise ValueError(f"its parts do not add up to {length}")
    ends = list(itertools.accumulate(split or [-(-length // outputs)] * outputs, initial=0))
    return [tensors.cut(x, axis, start, end) for start, end in itertools.pairwise(ends)]


@operator("Pad", since=2, fixed=["pads", "axes"])
def pad(
    x: Value,
    pads: Sequence[int],
    constant_value: Value | None = None,
    axes: Sequence[int] | None = None,
    *,
    mode: str,
    value: float = 0,
) -> Value:
    before, after = [0] * x.rank, [0] * x.rank
    padded = range(x.rank) if axes is None else axes
    for axis, first, last in zip(padded, pads[: len(padded)], pads[len(padded) :], strict=True):
        before[axis], after[axis] = first, last
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Unsupported(f"has the mode {mode!r}")
    if mode != "constant":
        x = tensors.pad(x, np.minimum(before, 0).tolist(), np.minimum(after, 0).tolist(), 0)
        margins = np.maximum([before, after], 0).T
        return tensors.take(x, {axis: np.pad(np.arange(x.shape[axis]), margins[axis], mode) for axis in range(x.rank)})  # type: ignore[call-overload]
    if constant_value is None or not constant_value.size:
        return tensors.pad(x, before, after, np.array(value, x.dtype).item())
    if constant_value.data is not None:
        return tensors.pad(x, before, after, constant_value.array().item())
    is_inside = tensors.pad(tensors.full(x.shape, True, np.dtype(bool)), before, after, False)
    return is_inside.select(tensors.pad(x, before, after, 0), tensors.reshape(constant_value, ()))


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    parts, order = ((*block, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (0, 1, 4, 2, 5, 3))
    spread = tensors.transpose(tensors.reshape(x, (batch, *parts, height, width)), order)
    return tensors.reshape(spread, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    blocks = tensors.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    gathered = tensors.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return tensors.reshape(gathered, (batch, channels * blocksize**2, height, width))


@operator("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    diagonals = tensors.count_up(x.shape, -1, INT64) - tensors.count_up(x.shape, -2, INT64)
    first = tensors.reshape(k, ()) if k else constant(0, INT64)
    return (diagonals >= first if upper else diagonals <= first).select(x, 0)


@operator("ReverseSequence")
def reverse_sequences(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    times, ends = tensors.count_up(x.shape, time_axis, INT64), tensors.along(lengths, batch_axis, x.rank)
    sources = (times < ends).select(ends - 1 - times, times)
    return gather_elements(x, tensors.broadcast(sources, x.shape), axis=time_axis)

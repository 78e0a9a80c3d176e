"""Finds a model's tensors in the memory that tinygrad's kernels wrote, for tinygrad does not say which is where.

It stores the operand of each convolution and matrix product, in one of a few layouts. The buffer and the layout are
those in which some hundred elements are nearest to the reference's.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .reference import operators, parts, plain
from .reference.editing import FLOATS
from .reference.skeleton import Skeleton
from .samples import Arrays

_PROBES = 256
_FEWEST_ELEMENTS = 8  # fewer could match by chance
_FURTHEST = 0.3  # a share of the tensor's own spread. Another tensor is about 1.4 away
_MOST_PADDING = 256  # elements after a row, which an image needs for its alignment
_TYPES = (np.dtype(np.float16), np.dtype(np.float32))


@dataclass(frozen=True)
class _Match:
    distance: float
    tensor: str
    buffer: int
    dtype: np.dtype
    strides: tuple[int, ...]  # in elements


def candidates(skeleton: Skeleton) -> list[str]:
    """Returns the tensors that tinygrad is likely to store."""
    kinds = parts.cut_points(skeleton)
    readers = (node for node in skeleton.model.graph.node if node.op_type in operators.PRODUCTS)
    return list(dict.fromkeys(node.input[0] for node in readers if kinds.get(node.input[0]) in FLOATS))


def located(skeleton: Skeleton, engine: str, inputs: Arrays, buffers: Sequence[np.ndarray]) -> Arrays:
    """`buffers` are the bytes that each kernel wrote."""
    if not (names := candidates(skeleton)):
        return {}
    exact = plain.outputs_of(parts.computing(skeleton, names), engine, inputs)
    matches = [match for name, values in exact.items() for match in _matches(name, values, buffers)]
    found, taken = {}, set()
    for match in sorted(matches, key=lambda match: match.distance):
        if match.tensor not in found and match.buffer not in taken:
            taken.add(match.buffer)
            strides = [stride * match.dtype.itemsize for stride in match.strides]
            view = np.ndarray(exact[match.tensor].shape, match.dtype, buffers[match.buffer].data, 0, strides)
            found[match.tensor] = np.ascontiguousarray(view)
    return found


def _matches(name: str, values: np.ndarray, buffers: Sequence[np.ndarray]) -> Iterator[_Match]:
    if values.size < _FEWEST_ELEMENTS:
        return
    places = np.unravel_index(np.random.default_rng(0).integers(values.size, size=_PROBES), values.shape)
    wanted, coordinates = values[places].astype(np.float64), np.stack(places, 1)
    with np.errstate(all="ignore"):
        spread = np.linalg.norm(wanted - wanted.mean())
        for dtype in _TYPES:
            sizes = {buffer.size for buffer in buffers if buffer.size % dtype.itemsize == 0}
            layouts = {size: _layouts(values.shape, size // dtype.itemsize) for size in sizes}
            for number, buffer in enumerate(buffers):
                if strides := layouts.get(buffer.size):
                    probed = buffer.view(dtype)[np.array(strides) @ coordinates.T]
                    distances = np.nan_to_num(np.linalg.norm(probed - wanted, axis=1) / spread, nan=np.inf)
                    if distances.min() < _FURTHEST:
                        yield _Match(distances.min(), name, number, dtype, strides[distances.argmin()])


def _layouts(shape: tuple[int, ...], elements: int) -> list[tuple[int, ...]]:
    """The strides with which a tensor fills a buffer, when each of its two innermost axes may be padded."""
    rank, found = len(shape), []
    if elements < math.prod(shape):
        return []
    axes = list(range(rank))
    # As it is, with the channels last, and with the heads of an attention inside its rows.
    orders = [axes, [*axes[:1], *axes[2:], *axes[1:2]], [*axes[:-3], *axes[-2:-1], *axes[-3:-2], *axes[-1:]]]
    for order in dict.fromkeys(map(tuple, orders)):
        *outer, rows, row = 1, *(shape[axis] for axis in order)
        plane, rest = divmod(elements, math.prod(outer))
        for padded_row in () if rest else range(row, row + _MOST_PADDING + 1):
            if plane % padded_row == 0 and rows <= plane // padded_row <= rows + _MOST_PADDING:
                sides = [*outer, plane // padded_row, padded_row][-rank:]
                found.append(tuple(math.prod(sides[order.index(axis) + 1 :]) for axis in axes))
    return list(dict.fromkeys(found))

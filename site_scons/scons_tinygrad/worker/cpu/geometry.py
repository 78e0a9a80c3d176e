"""ONNX's rules for windows, padding, slicing and resizing, as plain numbers."""

from collections.abc import Sequence

import numpy as np

from ..graph.ir import Graph, Node
from .window import Window


def window_of(graph: Graph, node: Node) -> Window:
    """`after` is the padding that the last window really reaches."""
    settings, source, result = node.attributes, graph.shape(node.inputs[0])[2:], graph.shape(node.output)[2:]
    rank = len(source)
    size = graph.shape(node.inputs[1])[2:] if node.op == "Conv" else tuple(settings["kernel_shape"])
    strides, dilations = (tuple(settings.get(key, (1,) * rank)) for key in ("strides", "dilations"))
    needed = [
        (result[axis] - 1) * strides[axis] + (size[axis] - 1) * dilations[axis] + 1 - source[axis]
        for axis in range(rank)
    ]
    automatic = settings.get("auto_pad", "NOTSET")
    if automatic.startswith("SAME"):
        before = tuple((max(total, 0) + (automatic == "SAME_LOWER")) // 2 for total in needed)
    else:
        before = tuple(settings.get("pads", (0,) * rank)[:rank])
    return Window(
        size, strides, dilations, before, tuple(max(total - first, 0) for total, first in zip(needed, before))
    )


def average_divisors(graph: Graph, node: Node, window: Window) -> np.ndarray:
    """How many elements each output of an AveragePool is the mean of."""
    source, result = graph.shape(node.inputs[0])[2:], graph.shape(node.output)[2:]
    declared_after = node.attributes["pads"][len(source) :] if "pads" in node.attributes else (0,) * len(source)
    after = window.after if node.attributes.get("auto_pad", "").startswith("SAME") else declared_after
    counts = np.ones((), np.float32)
    for axis, size in enumerate(source):
        taps = (
            np.add.outer(
                np.arange(result[axis]) * window.strides[axis], np.arange(window.size[axis]) * window.dilations[axis]
            )
            - window.before[axis]
        )
        inside = taps < size + after[axis] if node.attributes.get("count_include_pad") else (taps >= 0) & (taps < size)
        counts = np.multiply.outer(counts, inside.sum(1).astype(np.float32))
    return counts


def padding(graph: Graph, node: Node) -> tuple[list[int], float] | None:
    """The elements before each axis, and their value. None unless it is plain constant padding."""
    rank, pads = len(graph.shape(node.output)), graph.argument(node, 1, "pads")
    if node.attributes.get("mode", "constant") != "constant" or not pads or min(pads) < 0:
        return None
    before = [0] * rank
    for axis, count in zip(graph.argument(node, 3, "axes", range(rank)), pads):
        before[axis] = count
    return before, float(np.ravel(graph.argument(node, 2, "value", 0))[0])


def slicing(graph: Graph, node: Node) -> list[tuple[int, int, int]]:
    """(axis, first index, step)."""
    shape, starts = graph.shape(node.inputs[0]), graph.argument(node, 1, "starts")
    axes, steps = (
        graph.argument(node, 3, "axes", range(len(starts))),
        graph.argument(node, 4, "steps", [1] * len(starts)),
    )
    return [
        (axis, min(max(start + shape[axis] * (start < 0), 0), shape[axis] - 1), step)
        for axis, start, step in zip(axes, starts, steps)
    ]


def resize_tables(graph: Graph, node: Node) -> dict[int, np.ndarray] | None:
    """For each resized axis, the source coordinate of each output; whole numbers if the mode is nearest."""
    settings, source, result = node.attributes, graph.shape(node.inputs[0]), graph.shape(node.output)
    mode, coordinates = settings.get("mode", "nearest"), settings.get("coordinate_transformation_mode", "half_pixel")
    plain = not settings.get("antialias") and settings.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if (
        mode == "cubic"
        or not plain
        or coordinates not in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    ):
        return None
    given: Sequence[float] = graph.argument(node, 2, "scales") or ()
    scales = {axis % len(source): scale for axis, scale in zip(settings.get("axes", range(len(source))), given)}
    tables = {}
    place: np.ndarray
    for axis, (old, new) in enumerate(zip(source, result)):
        scale, index = np.float32(scales.get(axis, np.float32(new) / np.float32(old))), np.arange(new, dtype=np.float32)
        if scale == 1:
            continue
        if coordinates == "align_corners":
            place = index * (old - 1) / max(new - 1, 1)
        elif coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and new == 1):
            place = index / scale
        else:
            place = (index + 0.5) / scale - 0.5
        if mode == "nearest":
            rounded = {"floor": np.floor(place), "ceil": np.ceil(place), "round_prefer_ceil": np.floor(place + 0.5)}
            place = rounded.get(settings.get("nearest_mode", ""), np.ceil(place - 0.5))
        tables[axis] = np.clip(place, 0, old - 1)
    return tables

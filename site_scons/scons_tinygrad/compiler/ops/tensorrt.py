"""TensorRT's plugin for non-maximum suppression, in which detectors that are exported for a Jetson end."""

import math

import numpy as np

from ..ir import formulas, functions, primitives, tensors
from ..ir.detection import Suppress
from ..ir.dtypes import FLOAT, INT32, Unsupported
from ..ir.graph import Value, constant
from .indexing import gather_elements
from .reductions import sort_keys
from .registry import operator
from .selection import ordered_corners


@operator("EfficientNMS_TRT", domains=("", "TRT"))
def efficient_suppression(
    boxes: Value,
    scores: Value,
    anchors: Value | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int = -1,
    score_activation: int = 0,
    box_coding: int = 0,
    class_agnostic: int = 0,
) -> list[Value]:
    """Returns each picture's count, and its best boxes with their scores and classes, which zeros follow."""
    (batch, count, classes), kind = scores.shape, scores.dtype
    if boxes.shape not in ((batch, count, 4), (batch, count, 1, 4), (batch, count, classes, 4)) or not scores.size:
        raise ValueError("its boxes do not match its scores")
    if iou_threshold <= 0 or max_output_boxes < 1:
        raise Unsupported("has an iou_threshold or a max_output_boxes that is not positive")
    boxes = tensors.move_axis(tensors.reshape(boxes.convert(FLOAT), (batch, count, -1, 4)), 2, 1)
    corners = _decoded(boxes, anchors, is_centred=bool(box_coding))
    scores = tensors.move_axis(scores.convert(FLOAT), 2, 1)
    is_candidate = scores >= (_logit(score_threshold) if score_activation else score_threshold)
    is_candidate = is_candidate & tensors.count_up(scores.shape, 1).differs(background_class)
    kept = _kept(corners, is_candidate.select(scores, math.nan), iou_threshold, max_output_boxes, class_agnostic)

    def scores_at(places: Value) -> Value:
        return gather_elements(tensors.reshape(scores, (batch, -1)), functions.clamp(places, 0, last), axis=1)

    last, spare = classes * count - 1, max(max_output_boxes - kept.shape[1], 0)
    kept = tensors.pad(kept, (0, 0), (0, spare), -1)
    keys = (kept >= 0).select(~sort_keys(scores_at(kept)), int(np.iinfo(INT32).max))
    best = gather_elements(kept, primitives.Rank(max_output_boxes)(keys), axis=1)
    is_found, places = best >= 0, functions.clamp(best, 0, last)
    rows = tensors.reshape(corners, (batch, -1, 4))
    own_rows = tensors.broadcast(tensors.reshape(places % rows.shape[1], (batch, -1, 1)), (*best.shape, 4))
    confidence = formulas.sigmoid(scores_at(best)) if score_activation else scores_at(best)
    return [
        tensors.total(is_found.convert(INT32), [1]),
        tensors.reshape(is_found, (batch, -1, 1)).select(gather_elements(rows, own_rows, axis=1), 0).convert(kind),
        is_found.select(confidence, 0).convert(kind),
        is_found.select(places / count, 0),
    ]


def _logit(probability: float) -> float:
    return -math.inf if probability <= 0 else math.inf if probability >= 1 else -math.log(1 / probability - 1)


def _decoded(boxes: Value, anchors: Value | None, *, is_centred: bool) -> Value:
    """Takes boxes as (batch, class, box, 4), and returns their corners."""
    anchors = anchors and tensors.reshape(anchors.convert(FLOAT), (-1, 1, *boxes.shape[2:]))
    if not is_centred:
        return _ordered(boxes) + _ordered(anchors) if anchors else boxes
    centres, sizes = tensors.cut(boxes, 3, 0, 2), tensors.cut(boxes, 3, 2)
    if anchors:
        scales = tensors.cut(anchors, 3, 2)
        centres, sizes = centres * scales + tensors.cut(anchors, 3, 0, 2), formulas.exponential(sizes) * scales
    return tensors.concat([centres - sizes * 0.5, centres + sizes * 0.5], 3)


def _ordered(corners: Value) -> Value:
    return tensors.reshape(ordered_corners(tensors.reshape(corners, (1, -1, 4)), is_centred=False), corners.shape)


def _kept(corners: Value, scores: Value, least_overlap: float, most: int, across_classes: int) -> Value:
    """Returns the survivors of each picture, as places among its (class, box), with -1 in the gaps."""
    batch, classes, count = scores.shape
    corners = _ordered(corners)
    if across_classes:
        corners = tensors.broadcast(corners, (*scores.shape, 4))
    rivals = classes * count if across_classes else count
    corners = tensors.reshape(corners, (-1, rivals, 4))
    # The plugin also drops a box whose overlap equals the threshold.
    limits = (constant([x], FLOAT) for x in (np.nextafter(FLOAT.type(least_overlap), FLOAT.type(0)), -math.inf))
    kept = Suppress(min(most, rivals))(corners, tensors.reshape(scores, (corners.shape[0], -1, rivals)), *limits)
    kept = tensors.reshape(kept, (batch, -1, kept.shape[1]))
    return tensors.reshape((kept >= 0).select(kept + tensors.count_up(kept.shape, 1) * rivals, -1), (batch, -1))

"""EfficientNMS_TRT, against a plain greedy search."""

import numpy as np
import pytest

from support.operator_cases import Cases

BOXES, CLASSES = 12, 3
SETTINGS = {"score_threshold": 0.5, "iou_threshold": 0.25, "max_output_boxes": 9, "plugin_version": "1"}


def ordered(boxes):
    return np.concatenate([pick(boxes[..., :2], boxes[..., 2:]) for pick in (np.minimum, np.maximum)], -1)


def overlap(first, second):
    first, second = ordered(first), ordered(second)
    shared = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0).prod()
    return shared and shared / (sum((box[2:] - box[:2]).prod() for box in (first, second)) - shared)


def corners_of(boxes, anchors, is_centred):
    if not is_centred:
        return boxes if anchors is None else ordered(boxes) + ordered(anchors)
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    if anchors is not None:
        centres, sizes = centres * anchors[..., 2:] + anchors[..., :2], np.exp(sizes) * anchors[..., 2:]
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def detections(corners, scores, settings):
    """Returns a row of corners, score and class for each box that one picture keeps."""
    scores, kept = 1 / (1 + np.exp(-scores)) if settings.get("score_activation") else scores, []
    for box, kind in sorted(np.ndindex(scores.shape), key=lambda place: -scores[place]):
        own = corners[box, kind % corners.shape[1]]
        rivals = (row[:4] for row in kept if settings.get("class_agnostic") or row[5] == kind)
        is_candidate = scores[box, kind] >= settings["score_threshold"] and kind != settings.get("background_class")
        if is_candidate and all(overlap(own, other) < settings["iou_threshold"] for other in rivals):
            kept.append(np.array([*own, scores[box, kind], kind]))
    return np.reshape(kept, (-1, 6))[: settings["max_output_boxes"]]


@pytest.mark.parametrize(
    ("shape", "has_anchors", "changed"),
    [
        ((BOXES, 4), False, {}),
        ((BOXES, CLASSES, 4), True, {"background_class": 1, "max_output_boxes": 40}),
        ((BOXES, 1, 4), True, {"class_agnostic": 1, "box_coding": 1, "score_activation": 1, "score_threshold": 0.6}),
    ],
)
def test_as_a_greedy_search(builder, shape, has_anchors, changed):
    cases, settings = Cases(opset=11), SETTINGS | changed
    inputs = [cases.normal(2, *shape), cases.normal(2, BOXES, CLASSES)]
    anchors = np.float32(cases.random.uniform(0.5, 1, (1, BOXES, 4))) if has_anchors else None
    cases.case("EfficientNMS_TRT", *inputs, *[anchors] * has_anchors, results=4, domain="TRT", **settings)
    model = builder.build(cases.model())
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    boxes, scores = (cases.feeds[name] for name in inputs)
    # The plugin keeps a score that equals its threshold, and drops a box whose overlap equals the other.
    boxes[1, :2], scores[1] = np.reshape([[0, 0, 1, 1], [0, 0, 1, 4]], (2, *[1] * (len(shape) - 2), 4)), -9
    scores[1, :2, 0], scores[1, 2, 2] = [2, 1], 0.5
    anchors = anchors[:, :, None] if has_anchors else None
    corners = corners_of(boxes.reshape(2, BOXES, -1, 4), anchors, settings.get("box_coding"))
    for picture, (count, *columns) in enumerate(zip(*model(cases.feeds).values())):
        expected = detections(corners[picture], scores[picture], settings)
        assert count.tolist() == [len(expected)] != [0]
        padded = np.pad(expected, [(0, settings["max_output_boxes"] - len(expected)), (0, 0)])
        np.testing.assert_allclose(np.column_stack(columns), padded, atol=1e-5)

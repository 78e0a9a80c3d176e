"""Spells out TensorRT's EfficientNMS_TRT with ONNX's NonMaxSuppression and TopK."""

import math
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from .spelling import Spelling

_FLOAT, _INT32 = TensorProto.FLOAT, TensorProto.INT32
_DROPPED = -1e30  # in place of a score. Unlike an infinity, it stays a number whatever noise does to it


class EfficientNms(Spelling):
    operators = frozenset(["EfficientNMS_TRT"])

    def spell(self, node: NodeProto, settings: dict[str, Any]) -> list[str]:
        boxes, given, *anchors = (self.emit("Cast", name, to=_FLOAT) for name in node.input if name)
        count, classes, most = self.side(given, 1), self.side(given, 2), settings["max_output_boxes"]
        corners = self._corners(self.reshaped(boxes, 0, 0, -1, 4), anchors, settings.get("box_coding", 0))
        # From here on, each class has a copy of each box, and a picture's classes follow each other in one list.
        corners = self.emit("Expand", corners, self.shape(1, 1, classes, 1))
        corners = self.reshaped(self.emit("Transpose", corners, perm=[0, 2, 1, 3]), 0, -1, 4)
        scores = self.reshaped(self.emit("Transpose", self._candidates(given, settings), perm=[0, 2, 1]), 0, -1)
        rivals = self.side(scores, 1) if settings.get("class_agnostic") else count
        survivors = self._survivors(corners, scores, rivals, settings)
        spare = self.emit("Expand", self.constant(_DROPPED), self.shape(self.side(scores, 0), most))
        best, places = self.fresh_name(), self.fresh_name()
        ranked = self.emit("Concat", survivors, spare, axis=1), self.integers([most])
        self.keep(NodeProto(op_type="TopK", input=ranked, output=[best, places]))
        is_found = self.emit("Greater", best, self.constant(_DROPPED / 2))
        places = self.emit("Where", is_found, places, self.integers(0))
        rows = self.emit("Expand", self.reshaped(places, 0, 0, 1), self.integers([1, 1, 4]))
        found_boxes = self.emit("GatherElements", corners, rows, axis=1)
        confidence = self.emit("GatherElements", scores, places, axis=1)
        confidence = self.emit("Sigmoid", confidence) if settings.get("score_activation") else confidence
        floats = (
            self.emit("Where", self.reshaped(is_found, 0, 0, 1), found_boxes, self.constant(0)),
            self.emit("Where", is_found, confidence, self.constant(0)),
        )
        total = self.emit("MatMul", self.emit("Cast", is_found, to=_INT32), self.constant([1] * most, _INT32))
        return [
            self.reshaped(total, -1, 1),
            *(self.emit("Cast", own, to=self.kind_of(node.input[1])) for own in floats),
            self.emit("Cast", self.emit("Div", places, count), to=_INT32),
        ]

    def _halves(self, boxes: str) -> list[str]:
        return [self.picked(boxes, 3, places) for places in ([0, 1], [2, 3])]

    def _corners(self, boxes: str, anchors: list[str], is_centred: int) -> str:
        first, second = self._halves(boxes)
        if anchors:
            origin, extent = self._halves(self.reshaped(anchors[0], -1, self.side(boxes, 1), 1, 4))
            if is_centred:
                first = self.emit("Add", self.emit("Mul", first, extent), origin)
                second = self.emit("Mul", self.emit("Exp", second), extent)
            else:
                first, second = (
                    self.emit("Add", self.emit(end, first, second), self.emit(end, origin, extent))
                    for end in ("Min", "Max")
                )
        if is_centred:
            reach = self.emit("Mul", second, self.constant(0.5))
            first, second = self.emit("Sub", first, reach), self.emit("Add", first, reach)
        return self.emit("Concat", first, second, axis=3)

    def _candidates(self, scores: str, settings: dict[str, Any]) -> str:
        least = settings["score_threshold"]
        if settings.get("score_activation"):
            least = math.log(least / (1 - least)) if 0 < least < 1 else math.copysign(math.inf, least - 0.5)
        last = self.emit("Gather", self.emit("Shape", scores), self.integers(2))
        classes = self.emit("Range", self.integers(0), last, self.integers(1))
        is_background = self.emit("Equal", classes, self.integers(settings.get("background_class", -1)))
        is_dropped = self.emit("Or", self.emit("Less", scores, self.constant(least)), is_background)
        return self.emit("Where", is_dropped, self.constant(_DROPPED), scores)

    def _survivors(self, corners: str, scores: str, rivals: str, settings: dict[str, Any]) -> str:
        """Returns the scores without those of the suppressed boxes. Each run of `rivals` boxes competes alone."""
        grouped = self.reshaped(scores, -1, 1, rivals)
        overlap = float(np.nextafter(np.float32(settings["iou_threshold"]), np.float32(0)))
        limits = self.integers([settings["max_output_boxes"]]), self.constant(overlap), self.constant(_DROPPED / 2)
        kept = self.emit("NonMaxSuppression", self.reshaped(corners, -1, rivals, 4), grouped, *limits)
        nothing = self.emit("Expand", self.constant(_DROPPED), self.emit("Shape", grouped))
        placed = self.emit("ScatterND", nothing, kept, self.emit("GatherND", grouped, kept))
        return self.emit("Reshape", placed, self.emit("Shape", scores))

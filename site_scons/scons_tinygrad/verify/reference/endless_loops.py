"""Makes the engine refuse inputs on which a Loop does not end, where it would run for ever.

A trial's noise can be larger than the change at which a converging loop stops, so a trial is refused sooner: once it
has gone far past the exact run. To end its loop there and keep the results would make the extra iterations look like
rounding, and leave a count or a sum almost unchecked.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...formats.manifest import MAX_ITERATIONS
from ...formats.onnx_order import branches, needed_in_order
from ..samples import Arrays
from .editing import Rewrite, all_nodes

# An exact run is allowed each of these in turn, which shows about how many iterations it needs.
ALLOWANCES = (64, 256, 1024, MAX_ITERATIONS)
_ALLOWED = "scons-tinygrad/allowed iterations"
_MARGIN_OF_A_TRIAL = 16


def _has_condition(node: onnx.NodeProto | None) -> bool:
    """A body that only hands its flag on leaves the end of the loop to the trip count."""
    if node is None or node.op_type != "Loop":
        return False
    (body,) = branches(node)
    return any(own.op_type not in ("Identity", "Constant") for own in needed_in_order(body.node, [body.output[0].name]))


class _Bounded(Rewrite):
    def rewrite(self, node: onnx.NodeProto) -> None:
        self.keep(node)

    def end(self, owner: onnx.NodeProto | None) -> None:
        if owner is not None and owner.op_type == "Loop":
            self._fail_at(self.constant(MAX_ITERATIONS, TensorProto.INT64))

    def _fail_at(self, iteration: str) -> None:
        """From there on, the body reads beyond a table of one flag. That is an error in every engine."""
        number, goes_on = self.graph.input[0], self.graph.output[0]
        place = self.emit("Div", number.name, iteration)
        is_within = self.emit("Gather", self.constant([1], TensorProto.BOOL), place)
        goes_on.name = self.emit("And", goes_on.name, is_within)


class _BoundedByAllowance(_Bounded):
    def end(self, owner: onnx.NodeProto | None) -> None:
        if _has_condition(owner):
            self._fail_at(_ALLOWED)


def bound(graph: onnx.GraphProto) -> None:
    if any(node.op_type == "Loop" for node in all_nodes(graph)):
        _Bounded().apply(graph)


def any_has_condition(graph: onnx.GraphProto) -> bool:
    return any(map(_has_condition, all_nodes(graph)))


def add_allowance(graph: onnx.GraphProto) -> None:
    """Adds an input that limits the iterations of each loop with a condition."""
    _BoundedByAllowance().apply(graph)
    graph.input.append(helper.make_tensor_value_info(_ALLOWED, TensorProto.INT64, ()))


def feed_of_an_exact_run(allowance: int) -> Arrays:
    return {_ALLOWED: np.array(allowance, np.int64)}


def feed_of_a_trial(allowance: int) -> Arrays:
    """`allowance` is one that was enough for the exact run."""
    return feed_of_an_exact_run(_MARGIN_OF_A_TRIAL * allowance)

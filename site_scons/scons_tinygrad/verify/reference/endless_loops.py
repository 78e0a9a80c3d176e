"""Keeps the reference out of a Loop that does not end.

On some inputs it never would, and the engine then refuses them. In a trial, the noise can be larger than the change at
which a converging loop stops. Such a loop is ended some time after the exact run's was, and the trial goes on.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...formats.manifest import MAX_ITERATIONS
from ...formats.onnx_order import branches, needed_in_order
from ..samples import Arrays
from .editing import Rewrite, all_nodes

# An exact run is allowed each of these in turn, which shows about how many iterations it needs.
ALLOWANCES = tuple(MAX_ITERATIONS >> shift for shift in range(10, -1, -2))
_ALLOWED = "scons-tinygrad/allowed iterations"
_MARGIN_OF_A_TRIAL = 2


def _has_condition(node: onnx.NodeProto | None) -> bool:
    """A body that only hands its flag on leaves the end of the loop to the trip count."""
    if node is None or node.op_type != "Loop":
        return False
    (body,) = branches(node)
    return any(own.op_type not in ("Identity", "Constant") for own in needed_in_order(body.node, [body.output[0].name]))


class _Guard(Rewrite):
    def rewrite(self, node: onnx.NodeProto) -> None:
        self.keep(node)

    def go_on_only_if(self, flag: str) -> None:
        self.graph.output[0].name = self.emit("And", self.graph.output[0].name, flag)

    def fail_at(self, iteration: str) -> None:
        """From there on, the body reads beyond a table of one flag. That is an error in every engine."""
        place = self.emit("Div", self.graph.input[0].name, iteration)
        self.go_on_only_if(self.emit("Gather", self.constant([1], TensorProto.BOOL), place))


class _Bounded(_Guard):
    def end(self, owner: onnx.NodeProto | None) -> None:
        if owner is not None and owner.op_type == "Loop":
            self.fail_at(self.constant(MAX_ITERATIONS, TensorProto.INT64))


class _FailsWhenOver(_Guard):
    def end(self, owner: onnx.NodeProto | None) -> None:
        if _has_condition(owner):
            self.fail_at(_ALLOWED)


class _EndsWhenOver(_Guard):
    def end(self, owner: onnx.NodeProto | None) -> None:
        if _has_condition(owner):
            done = self.emit("Add", self.graph.input[0].name, self.constant(1, TensorProto.INT64))
            is_over = self.emit("Cast", self.emit("Div", done, _ALLOWED), to=TensorProto.BOOL)
            self.go_on_only_if(self.emit("Not", is_over))


def bound(graph: onnx.GraphProto) -> None:
    if any(node.op_type == "Loop" for node in all_nodes(graph)):
        _Bounded().apply(graph)


def add_allowance(exact: onnx.GraphProto, noisy: onnx.GraphProto) -> bool:
    """Returns whether any loop has a condition. If so, both graphs now have an input that limits its iterations."""
    if not any(map(_has_condition, all_nodes(exact))):
        return False
    for graph, guard in ((exact, _FailsWhenOver()), (noisy, _EndsWhenOver())):
        guard.apply(graph)
        graph.input.append(helper.make_tensor_value_info(_ALLOWED, TensorProto.INT64, ()))
    return True


def feed_of_an_exact_run(allowance: int) -> Arrays:
    return {_ALLOWED: np.array(allowance, np.int64)}


def feed_of_a_trial(allowance: int) -> Arrays:
    """`allowance` is one that was enough for the exact run."""
    return feed_of_an_exact_run(min(_MARGIN_OF_A_TRIAL * allowance, MAX_ITERATIONS))

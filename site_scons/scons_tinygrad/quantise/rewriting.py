"""Puts other nodes in the place of some of a graph's, at any depth."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from ..formats.onnx_order import branches, name_of, opset_of

MICROSOFT = "com.microsoft"
_PREFIX = "scons-tinygrad/quantised"
_OPSET_WITH_SCALES_BY_AXIS = 13

Replacement = Callable[["Writer", NodeProto], None]


class Writer:
    """Collects the new nodes, and the constants that they read."""

    def __init__(self, opset: int, *, is_widened: bool) -> None:
        """In a graph that `is_widened`, all that the model declares as halves is float32."""
        self.is_widened, self.constants = is_widened, dict[str, np.ndarray]()
        self.quantisers_domain = "" if opset >= _OPSET_WITH_SCALES_BY_AXIS else MICROSOFT
        self._nodes, self._made = list[NodeProto](), dict[object, str]()
        self._named: dict[int, str] = {}
        self._origin, self._count = "", 0

    def rewrite(self, graph: GraphProto, replacements: Mapping[str, Replacement]) -> None:
        """`replacements` are by the name of a node's first result."""
        outer = self._nodes, self._made
        self._nodes, self._made = [], {}
        for node in graph.node:
            for branch in branches(node):
                self.rewrite(branch, replacements)
            if node.output and node.output[0] in replacements:
                self._origin = name_of(node)
                replacements[node.output[0]](self, node)
            else:
                self._nodes.append(node)
        graph.ClearField("node")
        graph.node.extend(self._nodes)
        self._nodes, self._made = outer

    def constant(self, array: np.ndarray) -> str:
        """An array that is given twice is stored once."""
        if id(array) not in self._named:
            self._named[id(array)] = name = f"{_PREFIX}/constant {len(self.constants)}"
            self.constants[name] = array
        return self._named[id(array)]

    def emit(self, op: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        """A node that this graph already has is not made again."""
        key = (op, inputs, repr(attributes))
        if key not in self._made:
            self._count += 1
            self._made[key] = name = f"{self._origin}/{op} {self._count}"
            self._nodes.append(helper.make_node(op, inputs, [name], name, domain=domain, **attributes))
        return self._made[key]

    def product(self, op: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        """Emits the node that keeps the name of the one that it replaces."""
        self._count += 1
        result = f"{self._origin}/{op} {self._count}"
        self._nodes.append(helper.make_node(op, inputs, [result], self._origin, domain=domain, **attributes))
        return result

    def cast(self, name: str, declared: int, wanted: int) -> str:
        return name if self.is_widened or declared == wanted else self.emit("Cast", name, to=wanted)

    def floats(self, name: str, declared: int) -> str:
        return self.cast(name, declared, TensorProto.FLOAT)

    def finish(self, node: NodeProto, result: str) -> None:
        """Gives the result of the last new node the name of the old one's."""
        assert self._nodes[-1].output[0] == result
        self._nodes[-1].output[0] = node.output[0]
        self._made = {key: name for key, name in self._made.items() if name != result}


def rewritten(
    model: onnx.ModelProto, replacements: Mapping[str, Replacement], *, is_widened: bool
) -> dict[str, np.ndarray]:
    """Changes the model in place, and returns the constants that it now needs."""
    writer = Writer(opset_of(model), is_widened=is_widened)
    writer.rewrite(model.graph, replacements)
    if MICROSOFT not in (entry.domain for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return writer.constants

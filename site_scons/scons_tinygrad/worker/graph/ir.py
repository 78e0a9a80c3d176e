"""Nodes, and the type or constant value of every tensor."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

LATEST = 18  # the opset of the nodes that we add


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[str]  # an omitted input is ""
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    version: int = LATEST
    domain: str = ""

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    @property
    def output(self) -> str:
        return self.outputs[0]

    def __str__(self) -> str:
        output = next(filter(None, self.outputs), "")
        return self.op if output.startswith("\0") else f"{self.op} (output {output!r})"


@dataclass
class Graph:
    inputs: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)  # the model's name for an output, to the tensor's
    nodes: list[Node] = field(default_factory=list)
    types: dict[str, Type] = field(default_factory=dict)
    constants: dict[str, np.ndarray] = field(default_factory=dict)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.types[name].shape

    def fresh_name(self) -> str:
        """ONNX names are never ones that hold a NUL."""
        return f"\0{len(self.types)}"

    def constant(self, value: Any, name: str = "") -> str:
        array, name = np.asarray(value), name or self.fresh_name()
        self.constants[name], self.types[name] = array, Type(array.shape, array.dtype)
        return name

    def argument(self, node: Node, index: int, attribute: str, default: Any = None) -> Any:
        """A setting that old opsets give as an attribute, and new ones as a constant input."""
        if node.input(index):
            return self.constants[node.inputs[index]].tolist()
        return node.attributes.get(attribute, default)

    def consumers(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return found

    def drop_unused(self) -> None:
        live, kept = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if live.intersection(node.outputs):
                live.update(filter(None, node.inputs))
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: array for name, array in self.constants.items() if name in live}

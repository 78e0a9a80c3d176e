"""What the rewrites share that put standard ONNX nodes in the place of an operator."""

from typing import Any

from onnx import NodeProto, TensorProto, helper

from .editing import Rewrite


class Spelling(Rewrite):
    """A subclass lists its `operators`, and has a `spell` that returns a node's results."""

    operators: frozenset[str]

    def __init__(self, opset: int) -> None:
        super().__init__()
        self.opset = opset

    def spell(self, node: NodeProto, settings: dict[str, Any]) -> list[str] | None:
        """Returns None for a node that stays."""
        raise NotImplementedError

    def rewrite(self, node: NodeProto) -> None:
        settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        results = self.spell(node, settings) if node.op_type in self.operators else None
        if results is None:
            self.keep(node)
        for name, result in zip(node.output, results or ()):
            if name:
                self.emit("Identity", result, into=name)

    def kind_of(self, name: str) -> int:
        return self.types.get(name) or TensorProto.FLOAT

    def integers(self, numbers: int | list[int]) -> str:
        return self.constant(numbers, TensorProto.INT64)

    def reshaped(self, x: str, *sides: int | str) -> str:
        """A side is a number, or a tensor that lists some."""
        return self.emit("Reshape", x, self.shape(*sides))

    def shape(self, *sides: int | str) -> str:
        return self.emit("Concat", *(own if isinstance(own, str) else self.integers([own]) for own in sides), axis=0)

    def side(self, x: str, axis: int) -> str:
        return self.emit("Gather", self.emit("Shape", x), self.integers([axis]))

    def picked(self, x: str, axis: int, places: int | list[int]) -> str:
        return self.emit("Gather", x, self.integers(places), axis=axis)

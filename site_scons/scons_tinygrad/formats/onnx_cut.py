"""The builders' `outputs` and `constants`, applied to a parsed model. Compiler and reference start from that."""

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import Error, choices
from .images import Image
from .onnx_order import branches, name_of, needed_in_order, reads

MAX_ELEMENTS = 1 << 16  # of one constant
SELECTORS = ("Compress", "NonMaxSuppression", "NonZero")  # the data decides how many rows they give
_TAKING_LENGTHS = ("Range", "Resize")  # `capacity` bounds these only where nothing else does
_REARRANGING = {*"Cast Concat Expand Flatten Identity Pad Reshape Slice Split Squeeze Transpose Unsqueeze".split()}  # noqa: SIM905
_LEAST_SHARE_KEPT = 0.25  # of a model's nodes, by a cut that is worth suggesting
# `struct`'s letter for each of ONNX's element types.
_LETTERS = {1: "f", 2: "B", 3: "b", 4: "H", 5: "h", 6: "i", 7: "q", 9: "?", 10: "e", 11: "d", 12: "I", 13: "Q"}


@dataclass(frozen=True)
class Cut:
    outputs: tuple[str, ...] = ()  # none leaves the model's own
    constants: dict[str, Any] = field(default_factory=dict)  # numbers, or nested lists of them
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    capacity: int | None = None
    images: dict[str, Image] = field(default_factory=dict)  # which compiler and reference each work out alone

    def apply(self, graph: Any) -> set[str]:
        """Returns the inputs that are none any more."""
        stored = {tensor.name for tensor in graph.initializer}
        inputs = {value.name: value for value in graph.input if value.name not in stored}
        for name, numbers in self.constants.items():
            if name not in inputs:
                raise Error(f"constants names {name!r}, which is not an input. {choices(name, inputs)}")
            _pin(graph, name, inputs[name].type.tensor_type, numbers, self.shapes.get(name))
        if not self.outputs:
            return set(self.constants)
        _choose_outputs(graph, self.outputs)
        read = {name for node in needed_in_order(graph.node, self.outputs) for name in reads(node)}
        return set(self.constants) | (inputs.keys() - read - set(self.outputs))


def flattened(numbers: Any) -> tuple[tuple[int, ...], list[Any]]:
    """The shape and the elements of nested lists. Raises ValueError if their lengths differ."""
    shape, level = list[int](), [numbers]
    while level and all(isinstance(item, list) for item in level):
        (length,) = {len(item) for item in level}
        shape, level = [*shape, length], [inner for item in level for inner in item]
    return tuple(shape), level


def _pin(graph: Any, name: str, declaration: Any, numbers: Any, shape: Sequence[int] | None) -> None:
    given, elements = flattened(numbers)
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in declaration.shape.dim]
    declared = list(shape) if shape is not None else sizes if declaration.HasField("shape") else list(given)
    if not given:  # one number fills the input
        if None in declared[1:]:
            raise Error(f"constants fills {name!r}, whose size the model leaves open. Give that in `shapes`.")
        given = tuple(1 if size is None else size for size in declared)
    elif len(declared) != len(given) or any(size not in (None, own) for size, own in zip(declared, given)):
        wanted = tuple("?" if size is None else size for size in declared)
        raise Error(f"constants gives {name!r} with shape {given}, and the model takes {wanted}. Make them agree.")
    if declaration.elem_type not in _LETTERS or math.prod(given) >= 1 << 28:
        raise Error(f"constants cannot hold an input such as {name!r}. Export the model with it as a weight.")
    data = b"".join(_packed(name, number, _LETTERS[declaration.elem_type]) for number in elements)
    data *= math.prod(given) // max(len(elements), 1)
    graph.initializer.add(name=name, data_type=declaration.elem_type, dims=given, raw_data=data)


def _packed(name: str, number: float, letter: str) -> bytes:
    try:
        kept = number if letter in "efd" else bool(number) if letter == "?" else int(number)
        if letter in "efd" or kept == number:
            return struct.pack(f"<{letter}", kept)
    except (struct.error, OverflowError, ValueError):
        pass
    raise Error(f"constants gives {name!r} the value {number}, which its type cannot hold. Give one that it can.")


def _choose_outputs(graph: Any, names: Sequence[str]) -> None:
    known = [name for node in graph.node for name in node.output if name]
    known += [value.name for value in (*graph.input, *graph.initializer)]
    for name in (name for name in names if name not in known):
        of_node = [node.output[0] for node in graph.node if node.name == name and node.output]
        import difflib

        close = of_node or difflib.get_close_matches(name, known, n=1)
        guess = f"Did you mean {close[0]!r}? " if close else ""
        own = ", ".join(value.name for value in graph.output)
        raise Error(f"outputs names {name!r}, which is not a tensor of the model. {guess}Its own outputs are {own}.")
    declared = {value.name: value.SerializeToString() for value in (*graph.value_info, *graph.input, *graph.output)}
    graph.ClearField("output")
    for name in names:
        graph.output.add(name=name).MergeFromString(declared.get(name, b""))
    # A tensor is declared once.
    for place in reversed([place for place, value in enumerate(graph.value_info) if value.name in names]):
        del graph.value_info[place]


def outputs_before(graph: Any, refused: Collection[str]) -> list[str]:
    """The outputs that leave these nodes out: what they read of the model's work, and the outputs that need none.

    There are none if too little of the model would be left to be of any use.
    """

    def is_refused(node: Any) -> bool:
        return name_of(node) in refused or any(is_refused(inner) for branch in branches(node) for inner in branch.node)

    wanted = [value.name for value in graph.output]
    inputs = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    varying, lost, read = set(inputs), set[str](), list[str]()
    for node in needed_in_order(graph.node, wanted):
        operands = list(reads(node))
        if is_refused(node) or lost.intersection(operands):
            lost.update(filter(None, node.output))
            read += operands if is_refused(node) else []
        elif node.op_type not in ("Shape", "Size") and varying.intersection(operands):
            varying.update(filter(None, node.output))
    kept = [name for name in dict.fromkeys([*wanted, *read]) if name in varying and name not in inputs]
    least = max(_work_for(graph, wanted, varying | lost) * _LEAST_SHARE_KEPT, 1)
    return kept if lost and _work_for(graph, kept, varying) >= least else []


def _work_for(graph: Any, tensors: Sequence[str], varying: set[str]) -> int:
    """Counts the nodes that compute these tensors from the inputs, apart from those that only rearrange."""
    nodes = needed_in_order(graph.node, tensors)
    return sum(node.op_type not in _REARRANGING and not varying.isdisjoint(node.output) for node in nodes)


def capped_nodes(graph: Any) -> set[str]:
    """Those that `capacity` bounds. Candidates that a later node ranks are many more than results, and all are kept."""
    capped, ranked = set[str](), set[str]()

    def visit(inner: Any, *, is_ranked: bool) -> None:
        for node in reversed(needed_in_order(inner.node, [value.name for value in inner.output])):
            feeds_a_ranking = is_ranked or not ranked.isdisjoint(node.output)
            if node.op_type in _TAKING_LENGTHS or (node.op_type in SELECTORS and not feeds_a_ranking):
                capped.add(name_of(node))
            for branch in branches(node):
                visit(branch, is_ranked=feeds_a_ranking)
            if feeds_a_ranking or node.op_type in ("NonMaxSuppression", "TopK"):
                ranked.update(filter(None, reads(node)))

    visit(graph, is_ranked=False)
    return capped

"""The order in which an ONNX graph's nodes can run. Some converters write them in another."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import Error


def name_of(node: Any) -> str:
    """Many exporters give a node no name."""
    return node.name or next(filter(None, node.output), "")


def opset_of(model: Any) -> int:
    """Returns the version of ONNX's own operators that the model imports, or 0 if it imports none."""
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def branches(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_graphs(model: Any) -> Iterator[Any]:
    """Yields the model's graph and its functions, and all the branches and bodies inside them."""
    waiting = [model.graph, *model.functions]
    while waiting:
        yield (graph := waiting.pop())
        waiting += (branch for node in graph.node for branch in branches(node))


def reads(node: Any) -> Iterator[str]:
    """With what its branches take from outside."""
    yield from node.input
    for branch in branches(node):
        own = {value.name for value in (*branch.input, *branch.initializer)}
        own.update(name for inner in branch.node for name in inner.output)
        names = [*(name for inner in branch.node for name in reads(inner)), *(value.name for value in branch.output)]
        yield from (name for name in names if name not in own)


def needed_in_order(nodes: Sequence[Any], wanted: Sequence[str]) -> list[Any]:
    """The nodes that the wanted tensors need, each after those that it reads, and otherwise as they came."""
    nodes = list(nodes)
    maker = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    sources: dict[int, list[int]] = {}
    waiting = [maker[name] for name in wanted if name in maker]
    while waiting:
        if (place := waiting.pop()) not in sources:
            sources[place] = [maker[name] for name in reads(nodes[place]) if name in maker]
            waiting += sources[place]
    ordered: dict[int, None] = {}
    entered: set[int] = set()
    waiting = sorted(sources, reverse=True)
    while waiting:
        place = waiting[-1]
        missing = [source for source in sources[place] if source not in ordered]
        if not missing:
            ordered[waiting.pop()] = None
        elif place in entered:
            raise Error(f"tensor {nodes[place].output[0]!r} depends on itself. Export the model again.")
        else:
            entered.add(place)
            waiting += missing
    return [nodes[place] for place in ordered]

"""Decides which nodes get our kernels, and groups the nodes into alternating runs of ours and tinygrad's."""

from dataclasses import dataclass

from ..graph.ir import Graph, Node
from . import geometry
from .formula import EXPRESSIONS
from .kernel import C_TYPES, MAX_OPERANDS
from .simplify import is_float

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
PRODUCERS = ("Conv", "MatMul", "MaxPool", "AveragePool", "Reduce")
_MAX_BUFFERS = 56  # tinygrad passes at most 63 arguments, and a stage has some of its own


@dataclass
class Stage:
    native: bool
    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]


@dataclass
class Group:
    """Nodes that become one kernel: at most one that is not elementwise, and the elementwise ones after it."""

    head: Node | None
    tail: list[Node]

    @property
    def output(self) -> str:
        return self.tail[-1].output if self.tail else self.head.output  # type: ignore[union-attr]


def is_native(graph: Graph, node: Node) -> bool:
    names = [name for name in (*node.inputs, *node.outputs) if name]
    if node.domain or any(graph.types[name].dtype.name not in C_TYPES for name in names):
        return False
    if not all(graph.types[name].size for name in names if name not in graph.constants or node.op != "Resize"):
        return False
    settings_are_fixed = all(name in graph.constants for name in node.inputs[1:] if name)
    if node.op in (*RESHAPES, "Transpose", "Slice", "Split", "Expand"):
        return settings_are_fixed
    if node.op == "Concat" or (node.op == "Gather" and settings_are_fixed and graph.types[node.inputs[1]].size == 1):
        return True
    if any(node.outputs[1:]) or not is_float(graph, node.output):
        return False
    if node.op in ("Conv", "MaxPool", "AveragePool"):
        return settings_are_fixed and (node.op == "Conv" or len(graph.shape(node.output)) <= 4)
    if node.op == "Resize":
        return settings_are_fixed and geometry.resize_tables(graph, node) is not None
    if node.op == "Pad":
        return settings_are_fixed and geometry.padding(graph, node) is not None
    return node.op in (*EXPRESSIONS, *PRODUCERS, "Gather")


def split(graph: Graph) -> list[Stage]:
    """A node goes in the earliest run of its kind that has all its inputs, which makes the runs few and long."""
    level_of: dict[str, int] = {}
    levels: dict[int, list[Node]] = {}
    for node in graph.nodes:
        level = max((level_of.get(name, 0) for name in node.inputs), default=0)
        level += level % 2 == is_native(graph, node)
        levels.setdefault(level, []).append(node)
        level_of |= {name: level for name in node.outputs if name}
    consumers = graph.consumers()

    def stages_of(native: bool, nodes: list[Node]) -> list[Stage]:
        made, members = dict.fromkeys(name for node in nodes for name in node.outputs if name), set(nodes)
        read = dict.fromkeys(name for node in nodes for name in node.inputs if name)
        inputs = [name for name in read if name not in made and name not in graph.constants]
        outputs = [name for name in made if name in graph.outputs.values() or not members.issuperset(consumers[name])]
        if not native or len(inputs) + len(outputs) <= _MAX_BUFFERS:
            return [Stage(native, nodes, inputs, outputs)]
        if len(nodes) == 1:
            return [Stage(False, nodes, inputs, outputs)]
        return stages_of(native, nodes[: len(nodes) // 2]) + stages_of(native, nodes[len(nodes) // 2 :])

    return [stage for level in sorted(levels) for stage in stages_of(level % 2 == 0, levels[level])]


def fuse(graph: Graph, stage: Stage) -> list[Group]:
    """Grows each group backward from its last node, over the tensors that nothing else reads."""
    consumers = graph.consumers()
    group_of: dict[Node, Group] = {}
    groups = []
    for node in reversed(stage.nodes):
        readers = consumers[node.output]
        group = group_of.get(readers[0]) if readers and node.output not in stage.outputs else None
        joins = (
            group is not None
            and all(reader in group.tail for reader in readers)
            and graph.shape(node.output) == graph.shape(group.output)
            and (node.op in EXPRESSIONS or (node.op in PRODUCERS and group.head is None))
            and sum(len(member.inputs) for member in group.tail) + 8 <= MAX_OPERANDS
        )
        if group is None or not joins:
            group = Group(None, [])
            groups.append(group)
        if node.op in EXPRESSIONS:
            group.tail.insert(0, node)
        else:
            group.head = node
        group_of[node] = group
    return groups[::-1]

"""Joins elementwise nodes into expression trees, each behind at most one node that does other work."""

import math
from dataclasses import dataclass, field

from ..ir.dtypes import INT32
from ..ir.encoded import EncodedMatMul
from ..ir.expression import Call, Entry, Expression, Literal, Operand, Total
from ..ir.extents import Extent, Need
from ..ir.graph import Elementwise, Graph, Shape, Value, coming_from
from ..ir.layers import Attention
from ..ir.levels import is_byte
from ..ir.primitives import Broadcast, Conv, Fused, LookUp, MatMul, Pool, Reduce, Reshape, Slice, Transpose

HEADS = (Attention, Conv, EncodedMatMul, MatMul, Pool, Reduce)
MAX_OPERANDS = 24
MAX_COST = 256  # so that a long chain becomes many kernels that are alike, and not one that is slow to compile
_CHEAP = 6
_VIEWS = (Broadcast, Reshape, Slice, Transpose)


@dataclass(frozen=True)
class _Rows:
    shape: Shape
    axes: tuple[int, ...]
    depth: Extent | None


@dataclass(eq=False)
class _Group:
    members: list[Value] = field(default_factory=list)  # from the last to the first
    head: Value | None = None
    reads: set[Value] = field(default_factory=set)
    cost: int = 0
    axes: tuple[int, ...] = ()  # of the reductions among its members
    depth: Extent | None = None  # likewise

    def add(self, value: Value, *, as_head: bool) -> None:
        self.reads.discard(value)
        if as_head:
            self.head = value
        else:
            self.members.append(value)
            self.reads.update(operand for operand in value.operands if not operand.is_literal)
            self.cost += _cost(value)


def _cost(value: Value) -> int:
    primitive = value.producer and value.producer.primitive
    return max(primitive.op.cost, 1) if isinstance(primitive, Elementwise) else 1


def fuse(graph: Graph, longest_row: int = 0, *, has_slow_look_ups: bool = False) -> Graph:
    """A reduction of up to `longest_row` terms joins an expression that spreads its result over them, as in a norm.

    Where a look-up is slow, it gets a kernel of its own if that lets it skip padding.
    """
    of_rows, new = _of_rows(graph, longest_row), dict[Value, Value]()
    groups = _groups(graph, of_rows, {*graph.roots}, has_slow_look_ups)
    if quantised := _bytes_after_stored_sums(graph, groups):
        groups = _groups(graph, of_rows, {*graph.roots, *quantised}, has_slow_look_ups)
    for value in graph.computed():
        if (group := groups.get(value)) is None:
            new[value] = value.with_operands([new.get(item, item) for item in value.operands]).standing_for(value)
        elif value is next(iter(group.members), group.head):
            new[value] = _fused(group, new).standing_for(value)
    needs = {}
    for value, fused in new.items() if graph.needs else ():
        need, group = graph.needs.get(value, Need()), groups.get(value, _Group())
        if value in groups:
            need = Need(need.extents, graph.needs[group.head].depth if group.head in graph.needs else group.depth)
        if need.lengths:
            needs[fused] = need.with_lengths(lambda length: new.get(length, length))
    return Graph(graph.inputs, {name: new.get(value, value) for name, value in graph.outputs.items()}, needs=needs)


def _groups(
    graph: Graph, of_rows: dict[Value, _Rows], stored: set[Value], has_slow_look_ups: bool
) -> dict[Value, _Group]:
    """Grows each backward from its last node, over the values that nothing else reads and that need not be `stored`."""
    readers, shallow = graph.readers(), _shallow(graph)
    groups: dict[Value, _Group] = {}

    def is_of_its_rows(value: Value, group: _Group) -> bool:
        if value not in of_rows or group.head:
            return False
        rows = of_rows[value]
        is_alike = not group.axes or (group.axes, group.depth) == (rows.axes, rows.depth)
        return rows.shape == group.members[0].shape and is_alike

    def skips_more(value: Value, last: Value) -> bool:
        """A group computes as much of each member as is needed of its last."""
        return not {*graph.needs.get(value, Need()).extents} <= {*graph.needs.get(last, Need()).extents}

    def can_join(value: Value, group: _Group) -> bool:
        for reader in readers[value]:
            is_table = reader.made_by(LookUp) and reader.operands[0] is value
            if groups.get(reader) is not group or reader is group.head or is_table:
                return False
        if has_slow_look_ups and value.made_by(LookUp) and skips_more(value, group.members[0]):
            return False
        fills = value.shape == group.members[0].shape
        has_room = len(group.reads) + len(value.operands) <= MAX_OPERANDS and group.cost + _cost(value) <= MAX_COST
        if is_of_its_rows(value, group):
            return has_room
        if value.made_by(HEADS):
            return fills and group.head is None and not group.axes and not skips_more(value, group.members[0])
        return has_room and (fills or (value in shallow and _cost(value) <= _CHEAP and group.head is None))

    for value in reversed(graph.computed()):
        if value.made_by((Elementwise, LookUp, *HEADS)):
            group = None if value in stored else groups.get(readers[value][0])
            groups[value] = group = group if group and can_join(value, group) else _Group()
            if is_total := bool(group.members) and value.made_by(Reduce) and is_of_its_rows(value, group):
                group.axes, group.depth = of_rows[value].axes, of_rows[value].depth
            group.add(value, as_head=value.made_by(HEADS) and not is_total)
    return groups


def _bytes_after_stored_sums(graph: Graph, groups: dict[Value, _Group]) -> list[Value]:
    """Where two products of bytes meet, one of them is stored. Its quantised result is a quarter of its sums' size."""
    heads, found = dict[Value, Value](), list[Value]()
    for value in graph.computed():
        if value.made_by((Conv, MatMul)) and value.dtype == INT32 and not groups[value].members:
            heads[value] = value
        elif heads and value.made_by(Elementwise):
            sources = {heads.get(operand) for operand in value.operands if operand.data is None}
            if len(sources) == 1 and (head := sources.pop()) and value.shape == head.shape:
                if is_byte(value.dtype):
                    found.append(value)
                else:
                    heads[value] = head
    return found


def _of_rows(graph: Graph, longest: int) -> dict[Value, _Rows]:
    """The results of short reductions, and what is computed from those alone."""
    found: dict[Value, _Rows] = {}
    for value in graph.computed():
        assert value.producer is not None
        if isinstance(primitive := value.producer.primitive, Reduce):
            shape = value.operands[0].shape
            if math.prod(shape[axis] for axis in primitive.axes) <= longest:
                found[value] = _Rows(shape, primitive.axes, graph.needs.get(value, Need()).depth)
        elif isinstance(primitive, Elementwise):
            varying = [operand for operand in value.operands if operand.data is None]
            sources = {found.get(operand) for operand in varying}
            if len(sources) == 1 and (rows := sources.pop()) and value.shape == varying[0].shape:
                found[value] = rows
    return found


def _shallow(graph: Graph) -> set[Value]:
    """What is a few operations from the inputs. Computing it again for each element cheaply saves a kernel."""
    found: set[Value] = set()
    for value in graph.computed():
        if value.made_by((Elementwise, *_VIEWS)) and all(part in found or not part.producer for part in value.operands):
            found.add(value)
    return found


def _fused(group: _Group, new: dict[Value, Value]) -> Value:
    head, members = group.head, group.members[::-1]
    operands: dict[tuple[Value, bool], int] = {(head, False): 0} if head else {}
    expressions: dict[Value, Expression] = {}

    def expression_of(value: Value) -> Expression:
        if value not in expressions:
            if value.is_literal:
                expressions[value] = Literal(value.dtype, value.array().item())
            else:
                expressions[value] = Operand(value.dtype, operands.setdefault((value, False), len(operands)))
        return expressions[value]

    for value in members:
        assert value.producer is not None
        if isinstance(primitive := value.producer.primitive, Elementwise):
            expressions[value] = Call(value.dtype, primitive.op, tuple(map(expression_of, value.operands)))
        elif isinstance(primitive, Reduce):
            expressions[value] = Total(value.dtype, primitive.combiner, primitive.axes, expression_of(*value.operands))
        else:
            table, indices = value.operands
            expressions[value] = Entry(
                value.dtype, operands.setdefault((table, True), len(operands)), expression_of(indices)
            )
    nodes = [*([head] if head else []), *members]
    head_operands = head.operands if head else ()
    reads = [*head_operands, *(value for value, _ in operands if value is not head)]
    primitive = Fused(
        nodes[-1].shape,
        expression_of(nodes[-1]),
        head.producer.primitive if head and head.producer else None,
        len(head_operands),
    )
    with coming_from(origin for value in nodes if value.producer for origin in value.producer.origins):
        return primitive(*(new.get(value, value) for value in reads))

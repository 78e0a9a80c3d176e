"""tinygrad may compute a value in each kernel that reads it, and a compiler may round each copy its own way.

Then `x - floor(x)` is 0 in one kernel, while another has a floor that is 1 less. So such an `x` is stored once.
"""

from collections.abc import Iterator

from ...compiler.ir import formulas, scalars
from ...compiler.ir.graph import Elementwise, Graph, Value

_WHOLE = (formulas.floor, formulas.nearest, formulas.nearest_quotient)


def before_jumps(graph: Graph) -> set[Value]:
    readers, found = graph.readers(), set[Value]()
    for value in graph.computed():
        source = value.operands[0]
        truncates = value.made_by(scalars.CONVERT) and source.dtype.kind == "f" and value.dtype.kind in "iu"
        # A quantiser rounds too, but nothing else reads what it is given.
        if truncates or value.made_by(formulas.floor) or (value.made_by(formulas.nearest) and readers[source][1:]):
            found.update(_inexact_sources(source))
    return found


def _inexact_sources(value: Value) -> Iterator[Value]:
    waiting, seen = [value], {value}
    while waiting:
        value = waiting.pop()
        if value.made_by(scalars.SELECT) or value.made_by(scalars.NEGATE):
            new = {operand for operand in value.operands if operand.dtype.kind == "f"} - seen
            waiting, seen = [*waiting, *new], seen | new
        elif value.made_by(Elementwise) and not any(map(value.made_by, _WHOLE)) and not _is_quantised(value):
            yield value


def _is_quantised(value: Value) -> bool:
    """A rounded number and a zero point, whose sum is exact."""
    return value.made_by(scalars.ADD) and any(operand.made_by(op) for operand in value.operands for op in _WHOLE)

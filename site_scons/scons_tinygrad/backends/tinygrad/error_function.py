"""A shorter formula for the error function in a GELU, for a GPU that has an instruction for the exponential."""

from ...compiler.ir import formulas, scalars
from ...compiler.ir.functions import polynomial
from ...compiler.ir.graph import Graph, Value
from ...compiler.ir.scalars import A

# A minimax fit of log(1 - erf(x)) / x. It falls without end, so a large x needs no clamp.
_COEFFICIENTS = [
    *(-1.12838025, -0.636597736, -0.102919601, 0.0195839285),
    *(-0.000536890137, -0.00103243275, 0.000308813362, -3.14417368e-05),
]


@formulas.function(formulas.error_function.evaluate, cost=14)
def by_exponential(x: A) -> A:
    """Is within 2e-8 before rounding. Near 0 the subtraction leaves an error of 1e-7, however small the result is."""
    size = formulas.absolute(x)
    return formulas.with_sign(1 - formulas.exponential(size * polynomial(size, _COEFFICIENTS)), x)


def added_to_a_constant(graph: Graph) -> set[Value]:
    """Returns the error functions that are read only as in `1 + erf(x)`, which rounds as coarsely as that."""
    readers, outputs = graph.readers(), set(graph.outputs.values())
    return {
        value
        for value in graph.computed()
        if value.made_by(formulas.error_function)
        and value not in outputs
        and all(_hides_small_values(reader, value) for reader in readers[value])
    }


def _hides_small_values(reader: Value, term: Value) -> bool:
    others = [operand for operand in reader.operands if operand is not term]
    if len(others) != len(reader.operands) - 1 or any(other.data is None or other.size > 1 for other in others):
        return False
    numbers = [abs(other.array().item()) for other in others]
    if reader.made_by(scalars.MULTIPLY_ADD):
        return reader.operands[2] is not term and numbers[1] >= numbers[0]
    return reader.made_by(scalars.ADD) and numbers[0] >= 1

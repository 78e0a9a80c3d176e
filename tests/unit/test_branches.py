"""Seeded graphs of nested selections, before and after they become branches."""

import itertools

import numpy as np
import pytest

from scons_tinygrad.compiler.ir import tensors
from scons_tinygrad.compiler.ir.dtypes import BOOL, FLOAT
from scons_tinygrad.compiler.ir.graph import Graph, Value, coming_from
from scons_tinygrad.compiler.ir.interpreter import check, interpret
from scons_tinygrad.compiler.passes.skip_untaken import skip_untaken


def _nested_selections(random, values, conditions, depth):
    """Returns a product of earlier values, or a selection between two such trees. Any part may be used again."""
    if not depth or random.random() < 0.3:
        first, second = (values[place] for place in random.integers(len(values), size=2))
        made = tensors.matmul(first, second) / 128
    else:
        condition = conditions[random.integers(len(conditions))]
        condition = ~condition if random.random() < 0.3 else condition
        made = condition.select(*(_nested_selections(random, values, conditions, depth - 1) for _ in range(2)))
    if random.random() < 0.3:
        values.append(made)
        conditions.append(tensors.total(made, (0, 1)) > 0)
    return made


@pytest.mark.parametrize("seed", range(40))
def test_branches_give_what_selections_do(seed):
    """A branch that is skipped gives zeros in the interpreter, which would show if anything needed its results."""
    random = np.random.default_rng(seed)
    inputs = {name: Value((80, 80), FLOAT) for name in "xy"} | {name: Value((), BOOL) for name in "pq"}
    values, conditions = [inputs["x"], inputs["y"]], [inputs["p"], inputs["q"]]
    with coming_from(["node"]):
        graph = Graph(inputs, {name: _nested_selections(random, values, conditions, 3) for name in "abc"})
    check(branching := skip_untaken(graph))
    arrays = {name: random.normal(0, 12, (80, 80)).astype(FLOAT) for name in "xy"}
    for p, q in itertools.product((False, True), repeat=2):
        expected, found = (interpret(own, arrays | {"p": p, "q": q}) for own in (graph, branching))
        for name in expected:
            np.testing.assert_array_equal(found[name], expected[name])

"""Every family of operators, with our kernels for this CPU. The slow tier runs them on every back end."""

import numpy as np
import onnx
import pytest

from scons_tinygrad.compiler import ops
from support import families, needs
from support.graphs import Graph
from support.operator_cases import FAMILIES


@pytest.mark.filterwarnings("ignore:overflow encountered")  # in the limits for the largest doubles
@pytest.mark.parametrize("family", FAMILIES)
def test_family(builder, family):
    cases = families.cases_of(family)
    model = builder.build(cases.model())
    assert not builder.manifest()["verification"]["unchecked"]
    families.assert_right(cases, model(cases.feeds), builder)


def test_the_cpu_is_exact_where_onnxruntime_is(builder):
    graph, roots = Graph(), np.arange(1, 200, dtype=np.float32)
    graph.output(graph.op("Pow", graph.op("Abs", graph.input((199,), "squares")), graph.constant(0.5, np.float32)))
    graph.output(graph.op("ReduceMean", graph.input((41,), "ones")))
    found = builder.build(graph.model())(squares=roots**2, ones=np.ones(41, np.float32))
    assert [array.ravel().tolist() for array in found.values()] == [roots.tolist(), [1]]


def test_four_bit_weights_in_external_data(builder):
    graph, numbers = Graph(opset=21), np.arange(-8, 7)
    packed = (numbers[0::2] & 15) | (np.append(numbers[1::2], 0) & 15) << 4
    graph.constants.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [15], bytes(packed.tolist()), raw=True))
    weights = graph.op("DequantizeLinear", "w", graph.constant(0.5, np.float32))
    graph.output(graph.op("Mul", graph.input((15,), "x"), weights), "y")
    model = graph.model()
    model.ir_version = 10
    onnx.save(model, builder / "m.onnx", save_as_external_data=True, size_threshold=0, location="m.data")
    assert builder.build()(x=np.ones(15, np.float32))["y"].tolist() == (numbers / 2).tolist()


def test_the_table_in_the_docs_lists_the_definitions():
    from scons_tinygrad.compiler.ops import table

    assert table.markdown() in (needs.ROOT / "docs/reference/operators.md").read_text(), (
        "run python -m scons_tinygrad.compiler.ops.table"
    )
    assert all(f"`{name}`" in table.markdown() for domain, name in ops.DEFINITIONS if domain != "scons-tinygrad")

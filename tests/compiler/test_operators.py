"""One suite of operators, on every back end that can run here."""

from itertools import product

import numpy as np
import onnx
import pytest

from scons_tinygrad.compiler import ops
from scons_tinygrad.formats.onnx_cut import Cut
from scons_tinygrad.formats.onnx_order import needed_in_order
from support import devices, fake_cuda, graphs, needs
from support.graphs import Graph
from support.operator_cases import FAMILIES, Cases

BACK_ENDS = {
    "cpu": "profile='cpu'",
    "tinygrad": "profile='cpu', TINYGRAD_OPTIMIZE=0",
    "llvm": "profile='cpu-llvm', TINYGRAD_OPTIMIZE=0",
    "opencl": "profile='opencl'",
    "cuda": "profile='cuda'",
    "arm64": "profile='cross-arm64', shared=True",  # a library, as qemu takes long to import tinygrad
}
# The rest need TINYGRAD_SLOW. arm64 has the CPU's sources, and tinygrad's three compilers share its lowering.
QUICK = {
    "cpu": FAMILIES.keys(),
    "cuda": FAMILIES.keys() - {"long_sums"},
    "arm64": {"float_pairs", "holes", "integers", "only_our_kernels", "quantised", "selections", "windows"},
    "tinygrad": {"float_algebra", "float_pairs", "holes", "integers", "quotients"},
    "llvm": {"as_exported", "float_algebra", "functions", "movement", "quantised", "ranks_and_sums", "selections"},
    "opencl": {"float_pairs", "indices"},
}
RELATIVE_ERROR = {"float32": 2e-5, "float64": 1e-12}


def declare(project, back_end, model):
    {"llvm": needs.llvm, "opencl": needs.opencl}.get(back_end, lambda: None)()
    builder = "ModelLibrary" if back_end == "arm64" else "TinygradModel"
    return project.declare(f"env.{builder}('m.onnx', {BACK_ENDS[back_end]})", m=model)


def variables(back_end):
    return fake_cuda.variables() if back_end == "cuda" else {}


def artifact_in(project):
    return "libm.so" if (project / "libm.so").exists() else "m_tinygrad.pkl"


def results(project, feeds, env):
    """In a process of its own, as a process can open only one kind of OpenCL or CPU device."""
    np.savez(project / "feeds.npz", **feeds)
    model = f"scons_tinygrad.load({artifact_in(project)!r})"
    code = f"import numpy, scons_tinygrad; numpy.savez('results.npz', **{model}(dict(numpy.load('feeds.npz'))))"
    if artifact_in(project) == "libm.so":
        devices.on_arm64(project, needs.ROOT / "site_scons", "-c", code)
    else:
        project.python(code, env=env)
    return dict(np.load(project / "results.npz"))


def from_onnxruntime(cases, model, path):
    """It is not asked for what has an expectation of its own, for which it may lack a kernel."""
    wanted = [name for name in cases.outputs if name not in cases.expected]
    if not wanted:
        return {}
    part = onnx.ModelProto.FromString(model.SerializeToString())
    Cut(tuple(wanted)).apply(part.graph)
    needed = needed_in_order(model.graph.node, wanted)
    part.graph.ClearField("node")
    part.graph.node.extend(needed)
    onnx.save(part, path)
    return graphs.reference(path, cases.feeds)


def pairs():
    for family, back_end in product(FAMILIES, BACK_ENDS):
        if back_end in ("cpu", "cuda", "arm64") or family not in ("only_our_kernels", "long_orders"):
            yield pytest.param(family, back_end, marks=() if family in QUICK[back_end] else needs.slow)


@pytest.mark.parametrize(("family", "back_end"), list(pairs()))
def test_family(project, family, back_end):
    check_family(project, family, back_end, variables(back_end))


@pytest.mark.parametrize("version", ["0.12.0", "0.13.0"])
@pytest.mark.parametrize("family", ["quotients", "float_algebra"])
def test_older_tinygrads_keep_float_arithmetic(project, family, version):
    root = needs.test_tool(f"tinygrad-{version}")
    check_family(project, family, "tinygrad", {"TINYGRAD_ROOT": root, "PYTHONPATH": root})


def check_family(project, family, back_end, env):
    FAMILIES[family](cases := Cases())
    model = cases.model()
    declare(project, back_end, model).scons(env=env)
    assert not project.manifest(artifact_in(project))["verification"]["unchecked"]
    actual, wrong = results(project, cases.feeds, env), []
    for name, expected in (from_onnxruntime(cases, model, project / "part.onnx") | cases.expected).items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype), name
        if expected.dtype.kind == "f":
            is_right = np.isclose(actual[name], expected, RELATIVE_ERROR[expected.dtype.name], cases.slack[name], True)
        else:
            is_right = actual[name] == expected
        if not is_right.all():
            places = np.argwhere(~is_right)[:4].tolist()
            wrong.append(f"{name} at {places}: {actual[name][~is_right][:4]}, not {expected[~is_right][:4]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("back_end", ["cpu", "tinygrad", "cuda"])
def test_a_division_by_zero_does_not_trap(project, back_end):
    graph = Graph()
    divisors = graph.op("Add", graph.input((2,), "divisors", np.int32), graph.constant(1, np.int32))
    graph.output(graph.op("Div", graph.constant([7, -(2**31)], np.int32), divisors), "quotients")
    declare(project, back_end, graph.model()).scons(env=variables(back_end))
    found = results(project, {"divisors": np.int32([-1, -2])}, variables(back_end))
    assert found["quotients"].tolist() == [0, -(2**31)]


def test_the_cpu_is_exact_where_onnxruntime_is(project):
    graph, roots = Graph(), np.arange(1, 200, dtype=np.float32)
    graph.output(graph.op("Pow", graph.op("Abs", graph.input((199,), "squares")), graph.constant(0.5, np.float32)))
    graph.output(graph.op("ReduceMean", graph.input((41,), "ones")))
    declare(project, "cpu", graph.model()).scons()
    found = project.load()(squares=roots**2, ones=np.ones(41, np.float32))
    assert [array.ravel().tolist() for array in found.values()] == [roots.tolist(), [1]]


def test_four_bit_weights_in_external_data(project):
    graph, numbers = Graph(opset=21), np.arange(-8, 7)
    packed = (numbers[0::2] & 15) | (np.append(numbers[1::2], 0) & 15) << 4
    graph.constants.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [15], bytes(packed.tolist()), raw=True))
    weights = graph.op("DequantizeLinear", "w", graph.constant(0.5, np.float32))
    graph.output(graph.op("Mul", graph.input((15,), "x"), weights), "y")
    model = graph.model()
    model.ir_version = 10
    project.declare("env.TinygradModel('m.onnx')")
    onnx.save(model, project / "m.onnx", save_as_external_data=True, size_threshold=0, location="m.data")
    project.scons()
    assert project.load()(x=np.ones(15, np.float32))["y"].tolist() == (numbers / 2).tolist()


def test_a_device_without_float64_refuses_it(project):
    needs.package("tinymesa")
    graph = Graph()
    graph.output(graph.op("Exp", graph.input((4,), dtype=np.float64)))
    output = project.declare("env.TinygradModel('m.onnx')", m=graph.model()).refusal("profile=cross-qcom")
    assert "node 'n0_0' computes in float64, which the QCOM device lacks" in output


def test_the_table_in_the_docs_lists_the_definitions():
    from scons_tinygrad.compiler.ops import table

    assert table.markdown() in (needs.ROOT / "docs/operators.md").read_text(), (
        "run python -m scons_tinygrad.compiler.ops.table"
    )
    assert all(f"`{name}`" in table.markdown() for _, name in ops.DEFINITIONS)

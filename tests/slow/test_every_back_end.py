"""Every family of operators on every back end: it is right there, or it is refused by name."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

from support import devices, fake_cuda, families, needs
from support.graphs import Graph
from support.operator_cases import FAMILIES

BACK_ENDS = {
    "cpu": "profile='cpu'",
    "tinygrad": "profile='cpu', TINYGRAD_OPTIMIZE=0",
    "llvm": "profile='cpu-llvm', TINYGRAD_OPTIMIZE=0",
    "opencl": "profile='cross-opencl:adreno'",  # emulated by the build, and then run by this machine's driver
    "cuda": "profile='cuda'",
    "arm64": "profile='cross-arm64', shared=True",  # a library, as qemu takes long to import tinygrad
    "adreno": "profile='cross-qcom'",
    "amd": "profile='ours', TINYGRAD_PROFILES={'ours': {'base': 'cross-amd', 'optimize': True}}",
}
NEEDS = {
    "llvm": needs.llvm,
    "opencl": needs.opencl,
    "adreno": lambda: needs.package("tinymesa"),
    "amd": needs.llvm_for_amd,
}
# Their emulators are too slow. A build runs their kernels' twins on this machine, and holds them to onnxruntime.
ONLY_BUILT = ("adreno", "amd")
ARITHMETIC = ("functions", "float_pairs", "float_algebra", "quotients", "integers", "doubles")
# onnxruntime has no kernel for an Atan of float64, or for a Gemm of integers.
REFERENCES = dict.fromkeys(("doubles", "integers"), "onnx's reference evaluator")
NO_FLOAT64 = "computes in float64, which the QCOM device lacks"
NO_SUPPRESSION = "is a NonMaxSuppression, which tinygrad's kernels cannot express"
REFUSALS = {
    ("doubles", "adreno"): f"node 'n0_0' {NO_FLOAT64}",
    ("quotients", "adreno"): NO_FLOAT64,
    **{("only_our_kernels", back_end): NO_SUPPRESSION for back_end in ("tinygrad", "adreno")},
}


def declare(project, back_end, model):
    NEEDS.get(back_end, lambda: None)()
    builder = "ModelLibrary" if back_end == "arm64" else "TinygradModel"
    arguments = BACK_ENDS[back_end]
    if any(
        value.type.tensor_type.elem_type == TensorProto.DOUBLE for value in (*model.graph.input, *model.graph.output)
    ):
        arguments = arguments.replace("cross-opencl:adreno", "cross-opencl")
    return project.declare(f"env.{builder}('m.onnx', {arguments})", m=model)


def variables(back_end):
    return fake_cuda.variables() if back_end == "cuda" else {}


def artifact_in(project):
    return "libm.so" if (project / "libm.so").exists() else "m_tinygrad.pkl"


def results(project, back_end, feeds, env):
    """A process can open only one kind of OpenCL or CPU device, so most get their own."""
    if back_end == "cpu":
        return project.load()(feeds)
    np.savez(project / "feeds.npz", **feeds)
    model = f"scons_tinygrad.load({artifact_in(project)!r})"
    code = f"import numpy, scons_tinygrad; numpy.savez('results.npz', **{model}(dict(numpy.load('feeds.npz'))))"
    if back_end == "arm64":
        devices.on_arm64(project, needs.ROOT / "site_scons", "-c", code)
    else:
        project.python(code, env=env)
    return dict(np.load(project / "results.npz"))


def check_family(project, family, back_end, env):
    cases = families.cases_of(family)
    declare(project, back_end, cases.model()).scons(env=env)
    checked = project.manifest(artifact_in(project))["verification"]
    assert not checked["unchecked"]
    if back_end in ONLY_BUILT:
        assert checked["checked_on_host"] and checked["reference"] == REFERENCES.get(family, "onnxruntime")
    else:
        families.assert_right(cases, results(project, back_end, cases.feeds, env), project)


def is_covered_elsewhere(family, back_end):
    """The quick tier has our CPU kernels. tinygrad gives LLVM the same kernels as clang, apart from arithmetic."""
    return back_end == "cpu" or (back_end == "llvm" and family not in ARITHMETIC)


@pytest.mark.parametrize(
    ("family", "back_end"), [pair for pair in itertools.product(FAMILIES, BACK_ENDS) if not is_covered_elsewhere(*pair)]
)
def test_family(project, family, back_end):
    if refusal := REFUSALS.get((family, back_end)):
        assert refusal in declare(project, back_end, families.cases_of(family).model()).refusal()
    else:
        check_family(project, family, back_end, variables(back_end))


def test_an_adreno_takes_the_quotients_that_are_not_doubles(builder):
    NEEDS["adreno"]()
    cases = families.cases_of("quotients")
    outputs = [name for name, expected in cases.expected.items() if expected.dtype != np.float64]
    builder.build(cases.model(), profile="cross-qcom", outputs=outputs)
    assert list(builder.manifest()["verification"]["errors"]) == outputs


@pytest.mark.parametrize("version", ["0.12.0", "0.13.0"])
@pytest.mark.parametrize("family", ["quotients", "float_algebra"])
def test_older_tinygrads_keep_float_arithmetic(project, family, version):
    root = needs.test_tool(f"tinygrad-{version}")
    check_family(project, family, "tinygrad", {"TINYGRAD_ROOT": root, "PYTHONPATH": root})


@pytest.mark.parametrize("back_end", ["cpu", "tinygrad", "cuda"])
def test_a_division_by_zero_does_not_trap(project, back_end):
    graph = Graph()
    divisors = graph.op("Add", graph.input((2,), "divisors", np.int32), graph.constant(1, np.int32))
    graph.output(graph.op("Div", graph.constant([7, -(2**31)], np.int32), divisors), "quotients")
    declare(project, back_end, graph.model()).scons(env=variables(back_end))
    found = results(project, back_end, {"divisors": np.int32([-1, -2])}, variables(back_end))
    assert found["quotients"].tolist() == [0, -(2**31)]
